//! The hashes by which the Hub names a file's content.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

const READ_BYTES: usize = 1 << 20;

/// In lower-case hexadecimal.
#[derive(Clone, Debug)]
pub enum Hash {
    /// Of a file in Git LFS or Xet.
    Sha256(String),
    /// Of a file in Git itself.
    GitBlob(String),
}

impl Hash {
    /// `None` for anything else, such as a mirror's own name for a file.
    pub fn parse(text: &str) -> Option<Self> {
        let bytes = hex::decode(text).ok()?;
        match bytes.len() {
            32 => Some(Self::Sha256(hex::encode(bytes))),
            20 => Some(Self::GitBlob(hex::encode(bytes))),
            _ => None,
        }
    }

    pub fn hex(&self) -> &str {
        let (Self::Sha256(hex) | Self::GitBlob(hex)) = self;
        hex
    }

    pub async fn matches(&self, path: &Path) -> io::Result<bool> {
        let hash = self.clone();
        let file = File::open(path)?;
        tokio::task::spawn_blocking(move || Ok(hash.compute(file)? == hash.hex())).await?
    }

    fn compute(&self, mut file: File) -> io::Result<String> {
        let mut context = match self {
            Self::Sha256(_) => Context::new(&SHA256),
            Self::GitBlob(_) => {
                let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                context.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
                context
            }
        };
        let mut buffer = vec![0; READ_BYTES];
        loop {
            let len = file.read(&mut buffer)?;
            if len == 0 {
                return Ok(hex::encode(context.finish()));
            }
            context.update(&buffer[..len]);
        }
    }
}
