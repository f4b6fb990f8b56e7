//! OpenAI's Responses API.

mod conversation;
mod echo;
mod events;
mod input;
mod item;
pub mod stored;
mod tools;
mod writer;

use std::sync::Arc;

use kvlodge_engine::Sampling;
use serde_json::{Value, json};

pub use self::conversation::{Request, read};
pub use self::input::{input, reference};
pub use self::item::origin_of_item;
use self::writer::Writer;
use crate::openai::MAX_TOP_LOGPROBS;
use crate::{Fields, Format, Options, Result, Spelling};

/// Is given the finished response, without its log-probabilities, before the client can see its end.
pub type Keep = Box<dyn FnOnce(&Value) + Send>;

pub struct Identity {
    /// Starts with `resp_`.
    pub id: String,
    pub model: String,
    /// Set if the response is stored.
    pub keep: Option<Keep>,
}

pub fn options(fields: &Fields, defaults: &Sampling) -> Result<Options> {
    fields.refuse(&[
        ("background", json!(false)),
        ("context_management", Value::Null),
        ("conversation", Value::Null),
        ("moderation", Value::Null),
        ("prompt", Value::Null),
    ])?;
    let include: Vec<String> = fields.get("include")?.unwrap_or_default();
    let top = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let is_scored = top > 0 || include.iter().any(|wanted| wanted == "message.output_text.logprobs");
    let max_tokens = fields.count("max_output_tokens", 0..=usize::MAX)?;
    Ok(Options { max_tokens, logprobs: is_scored.then_some(top), ..Options::read(fields, defaults, "stop")? })
}

pub fn format(
    fields: &Fields,
    request: &Request,
    options: &Options,
    identity: Identity,
    spelling: Arc<dyn Spelling>,
) -> Result<Box<dyn Format>> {
    let echo = echo::echo(fields, options, &identity)?;
    Ok(Box::new(Writer::new(identity, echo, request.callees.clone(), spelling, options)))
}
