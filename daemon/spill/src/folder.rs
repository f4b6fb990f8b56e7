//! The files of one daemon, in a subfolder that it has locked.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use kvlodge_backend::Digest;
use kvlodge_cache::Name;

use crate::record::{HEADER_BYTES, Header};

const EXTENSION: &str = "block";
const UNFINISHED: &str = "unfinished";

pub struct Folder {
    path: PathBuf,
    file_bytes: usize,
    /// The system releases it when the process ends, however it ends.
    _lock: File,
}

impl Folder {
    /// Takes the first subfolder that no running daemon has.
    pub fn adopt(volume: &Path, file_bytes: usize) -> io::Result<Self> {
        let mut number = 0;
        loop {
            let path = volume.join(format!("replica-{number}"));
            DirBuilder::new().recursive(true).mode(0o770).create(&path)?;
            let lock = File::create(path.join("lock"))?;
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path, file_bytes, _lock: lock }),
                Err(TryLockError::WouldBlock) => number += 1,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    /// Removes the blocks that this daemon could not use. Files that are not named as blocks are left alone.
    pub fn scan(&self, numerics: &Digest) -> io::Result<Vec<Header>> {
        _ = fs::remove_file(self.path.join(UNFINISHED));
        let mut headers = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            if path.extension().is_none_or(|extension| extension != EXTENSION) {
                continue;
            }
            match self.header(&path, numerics) {
                Some(header) => headers.push(header),
                None => _ = fs::remove_file(path),
            }
        }
        Ok(headers)
    }

    fn header(&self, path: &Path, numerics: &Digest) -> Option<Header> {
        let bytes = self.read_up_to(path, HEADER_BYTES)?;
        let header = Header::parse(&bytes, numerics)?;
        let has_own_name = self.file(Name(header.name)) == path;
        has_own_name.then_some(header)
    }

    pub fn read(&self, name: Name) -> Option<Vec<u8>> {
        self.read_up_to(&self.file(name), self.file_bytes)
    }

    /// Opening a pipe or a device could wait for ever, and neither has a block's length.
    fn read_up_to(&self, path: &Path, len: usize) -> Option<Vec<u8>> {
        if fs::metadata(path).ok()?.len() != self.file_bytes as u64 {
            return None;
        }
        let mut bytes = vec![0; len];
        File::open(path).ok()?.read_exact(&mut bytes).ok()?;
        Some(bytes)
    }

    /// Nothing is synced: a file that a power cut tears fails its tag, and is a miss.
    pub fn write(&self, header: &Header, sealed: &[u8]) -> io::Result<()> {
        let unfinished = self.path.join(UNFINISHED);
        let written = File::create(&unfinished).and_then(|mut file| {
            file.write_all(bytemuck::bytes_of(header))?;
            file.write_all(sealed)?;
            fs::rename(&unfinished, self.file(Name(header.name)))
        });
        if written.is_err() {
            _ = fs::remove_file(&unfinished);
        }
        written
    }

    pub fn remove(&self, name: Name) {
        _ = fs::remove_file(self.file(name));
    }

    fn file(&self, name: Name) -> PathBuf {
        self.path.join(hex::encode(name.0)).with_extension(EXTENSION)
    }
}
