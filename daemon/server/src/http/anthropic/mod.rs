//! Anthropic's API: `/v1/messages` and `/v1/messages/count_tokens`.

mod conversation;
mod message;

use serde_json::{Value, json};

use self::conversation::conversation;
use self::message::Writer;
use super::options::Options;
use super::{ApiError, Call, Fields, Reply, Result};

pub fn messages(call: &Call, fields: &Fields) -> Result<Reply> {
    fields.refuse(&[("container", Value::Null), ("mcp_servers", Value::Null)])?;
    let max_tokens = fields.count("max_tokens", 0..=usize::MAX)?;
    if max_tokens.is_none() {
        return Err(ApiError::invalid("max_tokens", "this field is required"));
    }
    let options = Options { max_tokens, ..Options::read(fields, call.default_sampling(), "stop_sequences")? };
    let run = call.submit(vec![call.render(&conversation(fields)?)?], &options)?;
    Ok(Reply::Generated { run, format: Box::new(Writer::new(&call.name)), stream: options.stream })
}

pub fn count_tokens(call: &Call, fields: &Fields) -> Result<Reply> {
    Ok(Reply::Json(json!({"input_tokens": call.render(&conversation(fields)?)?.tokens.len()})))
}
