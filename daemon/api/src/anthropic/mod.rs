//! Anthropic's Messages API.

mod conversation;
mod message;

use kvlodge_engine::Sampling;
use serde_json::Value;

pub use self::conversation::conversation;
use self::message::Writer;
use crate::{ApiError, Fields, Format, Options, Result};

pub fn options(fields: &Fields, defaults: &Sampling) -> Result<Options> {
    fields.refuse(&[("container", Value::Null), ("mcp_servers", Value::Null)])?;
    let max_tokens = fields.count("max_tokens", 0..=usize::MAX)?;
    if max_tokens.is_none() {
        return Err(ApiError::invalid("max_tokens", "this field is required"));
    }
    Ok(Options { max_tokens, ..Options::read(fields, defaults, "stop_sequences")? })
}

pub fn format(model: &str) -> Box<dyn Format> {
    Box::new(Writer::new(model))
}
