//! A chat request, whichever API it came through.

use serde_json::{Map, Value};

use crate::Sections;

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// The answer ends after its first tool call.
    pub single_tool_call: bool,
    pub response_format: ResponseFormat,
    /// More variables for the chat template.
    pub template_kwargs: Map<String, Value>,
    pub ending: Ending,
    pub sections: Sections,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: Role,
    pub content: Vec<Part>,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The call that a [`Role::Tool`] message answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn text(role: Role, text: impl Into<String>) -> Self {
        Self { role, content: vec![Part::Text(text.into())], ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    System,
    Developer,
    #[default]
    User,
    Assistant,
    Tool,
}

impl Role {
    pub(crate) fn is_system(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }
}

#[derive(Clone, Debug)]
pub enum Part {
    Text(String),
    Image {
        /// A data URL.
        url: String,
        /// The model sees one small copy of the picture, and no tiles of its parts.
        low_detail: bool,
    },
}

#[derive(Clone, Debug)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema.
    pub parameters: Option<Value>,
    /// A forced call refuses a schema keyword that it cannot enforce, instead of passing over it.
    pub strict: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    /// The tools stay in the prompt, which keeps it cached, and the answer is read as plain text.
    None,
    Required,
    Named(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ResponseFormat {
    #[default]
    Text,
    JsonObject,
    JsonSchema(Value),
    /// The whole answer matches it.
    Regex(String),
    /// The answer is one of these.
    Choice(Vec<String>),
}

/// What follows the last message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// The opening of the assistant's turn.
    #[default]
    GenerationPrompt,
    /// Only the end of that message's turn.
    Closed,
    /// Nothing: the model goes on writing that message.
    ContinueFinal,
}
