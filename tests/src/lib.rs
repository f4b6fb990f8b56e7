//! What the workspace's tests share.

mod adapter;
mod client;
mod daemon;
mod manifests;
mod models;
mod soak;

pub use adapter::{seeded_values, write_adapter};
pub use client::{Client, Response, completion, prompt};
pub use daemon::{Daemon, eventually};
pub use manifests::{BLOCK_BYTES, Manifests, SMOL, merged};
pub use models::model;
pub use soak::soak;
