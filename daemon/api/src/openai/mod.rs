//! OpenAI's API: what its two generating routes share.

pub mod chat;
pub mod completions;
mod conversation;
mod structured_outputs;

use std::borrow::Cow;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use kvlodge_engine::Sampling;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use self::conversation::template_kwargs;
pub use self::conversation::{conversation, response_format};
use crate::format::event;
use crate::{Ending, Fields, Format, Options, Output, Result, Usage, random_id};

const MAX_CHOICES: usize = 16;
pub(crate) const MAX_TOP_LOGPROBS: usize = 20;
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
    fn new(fields: &Fields, model: &str, choices: C) -> Result<Self> {
        Ok(Self {
            choices,
            id: random_id(C::ID_PREFIX),
            created: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            model: model.to_owned(),
            stream_options: fields.get("stream_options")?.unwrap_or_default(),
        })
    }

    fn body(&self, outputs: Vec<Output>, usage: Option<Usage>, is_chunk: bool) -> impl Serialize {
        let usage = usage.map(|usage @ Usage { prompt_tokens, cached_tokens, generated_tokens, .. }| {
            json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": generated_tokens,
                "total_tokens": prompt_tokens + generated_tokens,
                "prompt_tokens_details": usage.with_miss(json!({"cached_tokens": cached_tokens})),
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
        let mut events = Vec::new();
        if C::OPENS_ALONE && output.opening.is_some() {
            let opening = Output { index: output.index, opening: output.opening.take(), ..Output::default() };
            events.push(event(None, &self.body(vec![opening], usage, true)));
        }
        events.push(event(None, &self.body(vec![output], usage, true)));
        events
    }

    fn last_events(&mut self, usage: Usage) -> Vec<Event> {
        let mut events = Vec::new();
        if self.stream_options.include_usage == Some(true) {
            events.push(event(None, &self.body(Vec::new(), Some(usage), true)));
        }
        events.push(Event::default().data("[DONE]"));
        events
    }
}

fn options(fields: &Fields, defaults: &Sampling) -> Result<Options> {
    let choices = fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1);
    fields.refuse(&[("best_of", choices.into())])?;
    Ok(Options { choices, ..Options::read_beside_structured_outputs(fields, defaults, "stop")? })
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
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut spelled = "bytes:".to_owned();
    for byte in bytes {
        spelled += &format!("\\x{byte:02x}");
    }
    spelled.into()
}
