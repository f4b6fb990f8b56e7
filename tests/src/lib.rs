//! What the workspace's tests share.

mod adapter;
mod client;
pub mod costly;
mod daemon;
mod emulator;
mod manifests;
mod metrics;
mod models;
mod process;
mod small_model;
mod soak;
mod weights;

pub use adapter::write_adapter;
pub use client::{Client, Response, completion, prompt};
pub use daemon::{Daemon, eventually};
pub use emulator::gpu_emulator;
pub use manifests::{BLOCK_BYTES, Manifests, SMOL, merged};
pub use models::model;
pub use process::allow_many_connections;
pub use rustix::process::Signal;
pub use small_model::write_small_model;
pub use soak::{soak, soak_model};
pub use weights::seeded_values;
