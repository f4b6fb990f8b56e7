//! One repository's folder in the cache, laid out as `huggingface_hub` does:
//!
//! - `blobs/<hash>` has a file's content,
//! - `snapshots/<commit>/<name>` links to it,
//! - `refs/<revision>` has a commit.
//!
//! `.kvlodge.checked/<hash>` is kvlodge's own, and describes a large file as it was when its hash was right.

use std::collections::HashMap;
use std::fs::{self, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use serde::Deserialize;

use crate::hash::Hash;
use crate::listing::{File, Listing, is_commit};

const CHECKED: &str = ".kvlodge.checked";
const SINGLE_FILE: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
/// A smaller file is hashed at every start, which takes milliseconds.
const LARGE_BYTES: u64 = 4 << 20;
const LOCK_INTERVAL: Duration = Duration::from_millis(200);

pub struct Cache {
    home: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repo: &str) -> Self {
        Self { home: root.join(format!("models--{}", repo.replace('/', "--"))) }
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.home.join("snapshots").join(commit)
    }

    pub fn blob(&self, commit: &str, file: &File) -> PathBuf {
        let name = match &file.hash {
            Some(hash) => hash.hex().to_owned(),
            // With the prefix, it is not taken for a hash of the content.
            None => format!("unhashed-{}", hex::encode(digest(&SHA256, format!("{commit}/{}", file.name).as_bytes()))),
        };
        self.home.join("blobs").join(name)
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.home.join("refs").join(revision)
    }

    /// `None` unless the revision is here with all its weights, which are fetched last.
    pub fn listing(&self, revision: &str) -> Option<Listing> {
        let commit = if is_commit(revision) {
            revision.to_owned()
        } else {
            fs::read_to_string(self.reference(revision)).ok()?.trim().to_owned()
        };
        let folder = self.snapshot(&commit);
        let files = files_in(&folder, Path::new("")).ok()?;
        (is_commit(&commit) && has_all_weights(&folder, &files)).then_some(Listing { commit, files })
    }

    /// A revision stays with its old commit until the new one could be served without the Hub.
    pub fn set_revision(&self, revision: &str, commit: &str) -> Result<()> {
        let reference = self.reference(revision);
        let is_set = revision == commit || fs::read_to_string(&reference).is_ok_and(|known| known == commit);
        if is_set || self.listing(commit).is_none() {
            return Ok(());
        }
        write(&reference, commit).with_context(|| format!("cannot write {}", reference.display()))
    }

    /// Daemons that share a volume take turns. The turn ends when the file is dropped.
    pub async fn lock(&self) -> Result<fs::File> {
        let cannot_write = || format!("cannot write to {}", self.home.display());
        fs::create_dir_all(self.home.join("blobs")).with_context(cannot_write)?;
        let lock = fs::File::create(self.home.join(".kvlodge.lock")).with_context(cannot_write)?;
        let mut has_waited = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::Error(error)) => return Err(error).with_context(cannot_write),
                Err(TryLockError::WouldBlock) if has_waited => {}
                Err(TryLockError::WouldBlock) => {
                    tracing::info!(folder = %self.home.display(), "waiting for another download");
                }
            }
            has_waited = true;
            tokio::time::sleep(LOCK_INTERVAL).await;
        }
    }

    /// Whether `path` has the content that is listed for `file`.
    pub async fn is_intact(&self, path: &Path, file: &File) -> Result<bool> {
        let cannot_read = || format!("cannot read {}", path.display());
        let metadata = match fs::metadata(path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(false),
            metadata => metadata.with_context(cannot_read)?,
        };
        if !metadata.is_file() || metadata.len() != file.size {
            return Ok(false);
        }
        let Some(hash) = &file.hash else { return Ok(true) };
        let noted = self.note(file).and_then(|note| fs::read_to_string(note).ok());
        if noted == Some(describe(&metadata)) {
            return Ok(true);
        }
        if file.size >= LARGE_BYTES {
            tracing::info!(file = file.name, bytes = file.size, "checking the cached file");
        }
        let is_intact = hash.matches(path).await.with_context(cannot_read)?;
        if is_intact {
            self.note_checked(path, file);
        }
        Ok(is_intact)
    }

    /// Where this fails, as in a read-only cache, the file is hashed again at the next start.
    pub fn note_checked(&self, path: &Path, file: &File) {
        if let Some(note) = self.note(file) {
            _ = fs::metadata(path).and_then(|metadata| write(&note, &describe(&metadata)));
        }
    }

    fn note(&self, file: &File) -> Option<PathBuf> {
        let hash = file.hash.as_ref().filter(|_| file.size >= LARGE_BYTES)?;
        Some(self.home.join(CHECKED).join(hash.hex()))
    }

    /// Gives a blob its name in a snapshot.
    pub fn link(&self, blob: &Path, commit: &str, file: &File) -> Result<()> {
        let path = self.snapshot(commit).join(&file.name);
        let up_to_home = "../".repeat(file.name.split('/').count() + 1);
        let target = Path::new(&up_to_home).join(blob.strip_prefix(&self.home)?);
        if fs::read_link(&path).is_ok_and(|known| known == target) {
            return Ok(());
        }
        _ = fs::remove_file(&path);
        // On a file system without links, the snapshot has the file itself.
        let linked = create_parent(&path).and_then(|()| symlink(target, &path).or_else(|_| fs::rename(blob, &path)));
        linked.with_context(|| format!("cannot write {}", path.display()))
    }
}

/// What changes when a file is written to or copied. The time of the inode's last change is left out, since Kubernetes
/// can set a volume's owner at every mount.
fn describe(metadata: &Metadata) -> String {
    format!("{} {} {}.{:09}", metadata.ino(), metadata.len(), metadata.mtime(), metadata.mtime_nsec())
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    create_parent(path)?;
    fs::write(path, text)
}

/// The files at or below `subfolder` of a snapshot. Each one's hash is the name of the blob that it links to.
fn files_in(snapshot: &Path, subfolder: &Path) -> io::Result<Vec<File>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(snapshot.join(subfolder))? {
        let entry = entry?;
        let name = subfolder.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            files.extend(files_in(snapshot, &name)?);
            continue;
        }
        let blob = fs::read_link(entry.path()).unwrap_or_default();
        files.push(File {
            name: name.to_string_lossy().into_owned(),
            // A link to nothing is listed too, so that it is found damaged.
            size: fs::metadata(entry.path()).map_or(0, |metadata| metadata.len()),
            hash: blob.file_name().and_then(|name| Hash::parse(name.to_str()?)),
        });
    }
    Ok(files)
}

fn has_all_weights(snapshot: &Path, files: &[File]) -> bool {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let has = |name: &str| files.iter().any(|file| file.name == name);
    if has(SINGLE_FILE) || !has(SHARD_INDEX) {
        return files.iter().any(File::is_weights);
    }
    let index = fs::read(snapshot.join(SHARD_INDEX)).ok().and_then(|text| serde_json::from_slice::<Index>(&text).ok());
    index.is_some_and(|index| index.weight_map.values().all(|shard| has(shard)))
}
