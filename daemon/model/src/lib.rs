//! kvlodge's decoder, its weights and its adapters.

mod architecture;
mod config;
mod error;
mod load;
mod options;
mod peft;
mod portable;
mod rotary;
mod selftest;
mod settings;
mod step;
mod tensors;
mod tuned;
mod weights;

pub use config::{Config, SamplingDefaults, model_files};
pub use error::Error;
pub use load::{AdapterLoader, Model, load};
pub use options::{Kernels, Options, Quantization};
pub use peft::ADAPTER_FILES;
pub use selftest::{Check, selftest};
