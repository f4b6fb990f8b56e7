//! Reads what transformers and PEFT save: JSON configurations, and tensors in the encoding that they are stored in.

mod files;
mod generated;
mod json;
mod quantized;
mod tensor;

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub use files::{INDEX_FILE, SINGLE_FILE, Safetensors};
pub use generated::{Generated, GeneratedCodes};
pub use json::ConfigJson;
pub use quantized::{Code, QuantizedFiles, QuantizedRow, QuantizedTensor, Scheme};
pub use safetensors::Dtype as Encoding;
pub use tensor::{StoredTensor, band_rows};

/// Named tensors: a model's files, or generated ones.
pub trait Checkpoint: Sync {
    /// For a tensor that a model may do without.
    fn has_optional(&self, name: &str) -> bool;

    /// Fails unless the tensor exists with this shape. Reads none of its values.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>>;
}

/// What is wrong with a file.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct Error {
    path: PathBuf,
    cause: String,
}

impl Error {
    pub fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.into(), cause: cause.to_string() }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
