//! OpenAI's API: what its two generating routes share.

mod chat;
mod completions;
mod conversation;

use std::borrow::Cow;
use std::time::SystemTime;

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::chat::chat;
pub use self::completions::completions;
pub use self::conversation::conversation;
use super::options::Options;
use super::record::Usage;
use super::reply::{Format, event};
use super::run::{Ending, Output};
use super::{Call, Fields, Result, random_id};
use crate::meters::unix_seconds;

const MAX_CHOICES: usize = 16;
const MAX_TOP_LOGPROBS: usize = 20;
/// OpenAI's stand-in for a log-probability that JSON cannot spell.
const UNLIKELY: f32 = -9999.0;

/// How one route writes its choices.
trait Choices: Send {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether a stream opens each choice with a chunk that holds nothing else. OpenAI's client counts the scores of a
    /// chat choice's first chunk twice.
    const OPENS_ALONE: bool;

    fn choice(&self, output: Output, is_chunk: bool) -> impl Serialize;
}

#[derive(Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

struct Envelope<C> {
    choices: C,
    id: String,
    created: u64,
    model: String,
    stream_options: StreamOptions,
}

#[derive(Serialize)]
struct Body<'a, T> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<T>,
    usage: Option<Value>,
}

impl<C: Choices> Envelope<C> {
    fn new(call: &Call, fields: &Fields, choices: C) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            choices,
            id: random_id(C::ID_PREFIX),
            created: unix_seconds(SystemTime::now()),
            model: call.name.clone(),
            stream_options: fields.get("stream_options")?.unwrap_or_default(),
        }))
    }

    fn body(&self, outputs: Vec<Output>, usage: Option<Usage>, is_chunk: bool) -> impl Serialize {
        let usage = usage.map(|Usage { prompt_tokens, cached_tokens, generated_tokens, miss_reason }| {
            json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": generated_tokens,
                "total_tokens": prompt_tokens + generated_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens, "cache_miss_reason": miss_reason.as_str()},
            })
        });
        let choices = outputs.into_iter().map(|output| self.choices.choice(output, is_chunk)).collect();
        let object = if is_chunk { C::CHUNK_OBJECT } else { C::OBJECT };
        Body { id: &self.id, object, created: self.created, model: &self.model, choices, usage }
    }
}

impl<C: Choices> Format for Envelope<C> {
    fn whole(&mut self, choices: Vec<Output>, usage: Usage) -> Response {
        Json(self.body(choices, Some(usage), false)).into_response()
    }

    fn events(&mut self, mut output: Output, usage: Usage) -> Vec<Event> {
        let usage = (self.stream_options.continuous_usage_stats == Some(true)).then_some(usage);
        let opening = output.opening.take_if(|_| C::OPENS_ALONE);
        let opening = opening.is_some().then(|| Output { index: output.index, opening, ..Output::default() });
        opening.into_iter().chain([output]).map(|output| event(None, &self.body(vec![output], usage, true))).collect()
    }

    fn last_events(&mut self, usage: Usage) -> Vec<Event> {
        let wants_usage = self.stream_options.include_usage == Some(true);
        let usage = wants_usage.then(|| event(None, &self.body(Vec::new(), Some(usage), true)));
        usage.into_iter().chain([Event::default().data("[DONE]")]).collect()
    }
}

fn options(call: &Call, fields: &Fields) -> Result<Options> {
    let choices = fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1);
    fields.refuse(&[("best_of", choices.into())])?;
    Ok(Options { choices, ..Options::read(fields, call.default_sampling(), "stop")? })
}

fn finish_reason(ending: Option<&Ending>) -> Option<&'static str> {
    Some(match ending? {
        Ending::Complete | Ending::StopString(_) => "stop",
        Ending::ToolCalls => "tool_calls",
        Ending::Length => "length",
    })
}

/// A token that is only part of a character is spelled as OpenAI spells it, which keeps such tokens apart as keys.
pub fn token_text(bytes: &[u8]) -> Cow<'_, str> {
    let spelled = |_| bytes.iter().fold("bytes:".to_owned(), |text, byte| text + &format!("\\x{byte:02x}")).into();
    str::from_utf8(bytes).map_or_else(spelled, Cow::from)
}
