//! A folder that many daemons use at once. A file appears whole, and those that were used longest ago go.

use std::cmp::Reverse;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// Of a file that is being written. Its writer holds a lock on it, which ends with the process.
const PARTIAL: &str = "partial";

/// The files that have one extension.
pub(super) struct Folder<'a> {
    pub path: &'a Path,
    pub extension: &'static str,
    /// How many are kept.
    pub most: usize,
}

impl Folder<'_> {
    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}.{}", self.extension))
    }

    /// Counts as a use, where the folder is writable.
    pub fn open(&self, name: &str) -> Option<File> {
        let file = File::open(self.file(name)).ok()?;
        _ = file.set_modified(SystemTime::now());
        self.tidy(self.most);
        Some(file)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.file(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// Says whether it wrote the file, which it does not if another daemon has done so or is at it.
    pub fn publish(&self, name: &str, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<bool> {
        if File::open(self.file(name)).is_ok() {
            return Ok(false);
        }
        fs::create_dir_all(self.path)?;
        self.tidy(self.most - 1);
        let is_same = |path: &PathBuf| path.file_name().is_some_and(|file| file.to_string_lossy().starts_with(name));
        if self.files(PARTIAL).iter().any(is_same) {
            return Ok(false);
        }
        // Like a download, it is as readable as the umask allows, since pods need not run as one user.
        let mut partial = tempfile::Builder::new()
            .prefix(&format!("{name}."))
            .suffix(&format!(".{PARTIAL}"))
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(self.path)?;
        partial.as_file().try_lock()?;
        write(partial.as_file_mut())?;
        // No sync: a file that a crash has torn fails its checksums.
        partial.persist(self.file(name))?;
        Ok(true)
    }

    /// Removes what dead writers left, and all but the `kept` files that were used last. An open file stays readable.
    fn tidy(&self, kept: usize) {
        for partial in self.files(PARTIAL) {
            // NFS locks only a file that is open for writing.
            let file = OpenOptions::new().write(true).open(&partial).or_else(|_| File::open(&partial));
            let is_abandoned = file.is_ok_and(|file| file.try_lock().is_ok());
            if is_abandoned {
                _ = fs::remove_file(partial);
            }
        }
        let mut files = self.files(self.extension);
        files.sort_by_cached_key(|file| Reverse(file.metadata().and_then(|metadata| metadata.modified()).ok()));
        for file in files.iter().skip(kept) {
            _ = fs::remove_file(file);
        }
    }

    fn files(&self, extension: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
    }
}
