//! How a model writes its turns. It is learned by rendering small conversations, never from the model's name.

use serde_json::json;

use crate::template::Template;

/// The ways of writing a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// Qwen: `<tool_call>{"name": "f", "arguments": {}}</tool_call>`
    Tagged,
    /// Llama: `{"name": "f", "parameters": {}}` as the whole answer
    Bare,
    /// Mistral 7B and Nemo: `[TOOL_CALLS][{"name": "f", "arguments": {}}]`
    Listed,
    /// Later Mistral models: `[TOOL_CALLS]f[ARGS]{}`, in some with `[CALL_ID]id` after the name
    Named { with_id: bool },
}

pub const TAG_OPEN: &str = "<tool_call>";
pub const TAG_CLOSE: &str = "</tool_call>";
pub const PYTHON_TAG: &str = "<|python_tag|>";
pub const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub const CALL_ID: &str = "[CALL_ID]";
pub const ARGS: &str = "[ARGS]";

impl CallFormat {
    /// What starts a call. In the bare format it is optional.
    pub fn opener(self) -> &'static str {
        match self {
            Self::Tagged => TAG_OPEN,
            Self::Bare => PYTHON_TAG,
            Self::Listed | Self::Named { .. } => TOOL_CALLS,
        }
    }

    /// The format's texts that a tokenizer may have as control tokens.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Tagged => &[TAG_OPEN, TAG_CLOSE],
            Self::Bare => &[PYTHON_TAG],
            Self::Listed => &[TOOL_CALLS],
            Self::Named { .. } => &[TOOL_CALLS, CALL_ID, ARGS],
        }
    }
}

pub struct Style {
    /// `None` where the template shows no tools, or writes calls in an unknown way.
    pub calls: Option<CallFormat>,
    /// Content must be a list of parts.
    pub needs_parts: bool,
    pub has_developer_role: bool,
    /// The template puts a space before an answer, so the one that the model writes there is no part of it.
    pub space_before_answer: bool,
}

impl Style {
    pub fn of(template: &Template, source: &str) -> Self {
        let needs_parts = !template.probe(&[json!({"role": "user", "content": "Ping"})], None, true).contains("Ping");
        let message = |role: &str, text: &str| json!({"role": role, "content": if needs_parts { json!([{"type": "text", "text": text}]) } else { json!(text) }});
        let question = message("user", "Ping");
        let opening = template.probe(std::slice::from_ref(&question), None, true);
        let answered = template.probe(&[question.clone(), message("assistant", "Pong")], None, false);

        let parameters =
            json!({"type": "object", "properties": {"x": {"type": "integer", "description": "X"}}, "required": ["x"]});
        let tool = json!({"type": "function", "function": {"name": "probe", "description": "Described", "parameters": parameters}});
        let mut call = message("assistant", "");
        call["tool_calls"] =
            json!([{"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}]);
        let called: String = template.probe(&[question, call], Some(&[tool]), false).split_whitespace().collect();
        let formats = [
            (r#"<tool_call>{"name":"probe","arguments":{"x""#, CallFormat::Tagged),
            (r#"[TOOL_CALLS][{"name":"probe","arguments":{"x""#, CallFormat::Listed),
            (r#"[TOOL_CALLS]probe[ARGS]{"x""#, CallFormat::Named { with_id: false }),
            (r#"[TOOL_CALLS]probe[CALL_ID]123456789[ARGS]{"x""#, CallFormat::Named { with_id: true }),
            (r#"{"name":"probe","parameters":{"x""#, CallFormat::Bare),
        ];
        let known = formats.into_iter().find(|(text, _)| called.contains(text) && called.contains("Described"));
        Self {
            calls: known.map(|(_, format)| format),
            needs_parts,
            has_developer_role: source.contains("'developer'") || source.contains("\"developer\""),
            space_before_answer: answered.strip_prefix(&opening).is_some_and(|rest| rest.starts_with(" Pong")),
        }
    }

    /// A template with no format of its own is taught the tagged one in the system message.
    pub fn call_format(&self) -> CallFormat {
        self.calls.unwrap_or(CallFormat::Tagged)
    }
}
