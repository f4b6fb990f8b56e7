//! `/v1/chat/completions`.

use std::borrow::Cow;
use std::sync::Arc;

use kvlodge_backend::Token;
use kvlodge_engine::Sampling;
use kvlodge_text::Event;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Choices, Envelope, MAX_TOP_LOGPROBS, UNLIKELY, finish_reason, token_text};
use crate::{ApiError, Ending, Fields, Format, Options, Output, Result, Scored, Spelling, random_id};

pub fn options(fields: &Fields, defaults: &Sampling) -> Result<Options> {
    fields.refuse(&[
        ("audio", Value::Null),
        ("echo", json!(false)),
        ("modalities", json!(["text"])),
        ("moderation", Value::Null),
        ("verbosity", json!("medium")),
        ("web_search_options", Value::Null),
    ])?;
    let logprobs = match (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?) {
        (true, top) => Some(top.unwrap_or(0)),
        (false, None | Some(0)) => None,
        (false, Some(_)) => return Err(ApiError::invalid("top_logprobs", "it needs `logprobs: true`")),
    };
    let limit = |name| fields.count(name, 0..=usize::MAX);
    let max_tokens = limit("max_completion_tokens")?.or(limit("max_tokens")?);
    Ok(Options { max_tokens, logprobs, ..super::options(fields, defaults)? })
}

pub fn format(fields: &Fields, model: &str, options: &Options, spelling: Arc<dyn Spelling>) -> Result<Box<dyn Format>> {
    let messages = Messages { spelling: options.logprobs.is_some().then_some(spelling) };
    Ok(Box::new(Envelope::new(fields, model, messages)?))
}

struct Messages {
    /// Set when scores are asked for.
    spelling: Option<Arc<dyn Spelling>>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    said: Said,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Said {
    Message(Message),
    Delta(Message),
}

#[derive(Default, Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// Absent, `null` or text.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<String>>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
}

impl Message {
    /// Makes `content` text, if it was absent or `null`.
    fn text_mut(&mut self) -> &mut String {
        self.content.get_or_insert_default().get_or_insert_default()
    }
}

#[derive(Default, Serialize)]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: Function,
}

#[derive(Default, Serialize)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: Vec<Chosen<'a>>,
    refusal: (),
}

#[derive(Serialize)]
pub(crate) struct Chosen<'a> {
    #[serde(flatten)]
    own: Logprob<'a>,
    top_logprobs: Vec<Logprob<'a>>,
}

#[derive(Serialize)]
struct Logprob<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
}

impl<'a> Chosen<'a> {
    pub(crate) fn new(Scored { token, score, .. }: &Scored, spelling: &'a dyn Spelling) -> Self {
        let entry = |&(token, logprob): &(Token, f32)| {
            let bytes = spelling.bytes(token);
            Logprob { token: token_text(bytes), logprob: logprob.max(UNLIKELY), bytes }
        };
        Self { own: entry(&(*token, score.logprob)), top_logprobs: score.top.iter().map(entry).collect() }
    }
}

impl Choices for Messages {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const OPENS_ALONE: bool = true;

    fn choice(&self, output: Output, is_chunk: bool) -> impl Serialize {
        let logprobs = self.spelling.as_ref().filter(|_| !output.scores.is_empty()).map(|spelling| {
            let chosen = output.scores.iter().map(|scored| Chosen::new(scored, &**spelling));
            Logprobs { content: chosen.collect(), refusal: () }
        });
        let mut message = message(output.events, is_chunk);
        if output.opening.is_some() {
            message.role = Some("assistant");
            message.content.get_or_insert(None);
        }
        // Only an answer that ends in tool calls may leave its content `null`.
        if output.ending.as_ref().is_some_and(|ending| !matches!(ending, Ending::ToolCalls)) {
            message.text_mut();
        }
        let said = if is_chunk { Said::Delta(message) } else { Said::Message(message) };
        Choice { index: output.index, said, logprobs, finish_reason: finish_reason(output.ending.as_ref()) }
    }
}

fn message(events: Vec<Event>, is_chunk: bool) -> Message {
    let mut message = Message::default();
    for event in events {
        match event {
            Event::Content(text) => message.text_mut().push_str(&text),
            Event::Reasoning(text) => message.reasoning_content += &text,
            Event::ToolCall { index, name } => message.tool_calls.push(ToolCall {
                index: is_chunk.then_some(index),
                id: Some(random_id("call_")),
                r#type: Some("function"),
                function: Function { name: Some(name), arguments: String::new() },
            }),
            Event::Arguments { index, text } => match message.tool_calls.last_mut() {
                Some(call) => call.function.arguments += &text,
                None => {
                    let function = Function { name: None, arguments: text };
                    message.tool_calls.push(ToolCall { index: Some(index), function, ..ToolCall::default() });
                }
            },
        }
    }
    message
}
