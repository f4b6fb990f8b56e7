//! How a model writes its turns. It is learned by rendering small conversations, never from the model's name.

use kvlodge_backend::Token;

use crate::probe::Probe;
use crate::template::Template;
use crate::turns::TurnRules;
use crate::vocabulary::Vocabulary;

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
    pub turns: TurnRules,
    /// What the template ends an answer with, where that is none of the model's end tokens.
    pub end_of_turn: Option<Token>,
}

impl Style {
    pub fn of(template: &Template, source: &str, vocabulary: &Vocabulary) -> Self {
        let probe = Probe::new(template);
        let calls = probe.call_format();
        Self {
            calls,
            needs_parts: probe.needs_parts,
            has_developer_role: source.contains("'developer'") || source.contains("\"developer\""),
            space_before_answer: probe.has_space_before_answer(),
            turns: probe.turn_rules(calls.is_some()),
            end_of_turn: probe.unnamed_end_of_turn(vocabulary),
        }
    }

    /// A template with no format of its own is taught the tagged one in the system message.
    pub fn call_format(&self) -> CallFormat {
        self.calls.unwrap_or(CallFormat::Tagged)
    }
}
