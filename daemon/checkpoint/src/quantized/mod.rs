//! Checkpoints whose matrices are stored as codes and scales.

mod find;
mod scheme;
mod tensor;

pub use find::QuantizedFiles;
pub use scheme::{Code, Scheme};
pub(crate) use tensor::Layout;
pub use tensor::{QuantizedRow, QuantizedTensor};
