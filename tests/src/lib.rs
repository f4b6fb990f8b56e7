//! What the workspace's tests share.

mod models;

pub use models::model;
