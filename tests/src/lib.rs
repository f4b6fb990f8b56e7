//! What the workspace's tests share.

mod adapter;
mod models;

pub use adapter::{seeded_values, write_adapter};
pub use models::model;
