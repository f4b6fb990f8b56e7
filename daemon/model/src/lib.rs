//! kvlodge's decoder, its weights and its adapters.

mod architecture;
mod config;
mod error;
mod gpu;
mod load;
mod options;
mod peft;
mod portable;
mod rotary;
mod selftest;
mod settings;
mod stage;
mod step;
mod tensors;
mod tuned;
mod weights;

pub use config::{Config, SamplingDefaults, model_files};
pub use error::Error;
pub use gpu::GPU_STEP_TOKENS;
pub use load::{AdapterLoader, Model, load, load_on_gpu};
pub use options::{GpuOptions, Kernels, Options, Quantization};
pub use peft::ADAPTER_FILES;
pub use selftest::{Check, GpuCheck, GpuSpeed, gpu_selftest, gpu_speeds, selftest};
