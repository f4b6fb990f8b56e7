//! The two ends of a request: a conversation becomes tokens, and generated tokens become an answer.

mod answer;
mod calls;
mod channels;
mod constraint;
mod conversation;
mod events;
mod files;
mod grammar;
mod json;
mod memo;
mod messages;
mod notation;
mod outline;
mod parser;
mod probe;
mod processor;
mod python;
mod reasoning;
mod schema;
mod section;
mod shown;
mod stops;
mod style;
mod syntax;
mod syntaxes;
mod template;
mod tokenizer;
mod tool_syntax;
mod turns;
mod utf8;
mod vocabulary;

use std::path::{Path, PathBuf};

pub use answer::{Answer, Reader};
pub use conversation::{Conversation, Ending, Message, Part, ResponseFormat, Role, Tool, ToolCall, ToolChoice};
pub use events::Event;
pub use files::processor_files;
pub use json::{RESERVED_KEY, has_reserved_key, parse_json, replace_lone_surrogates};
pub use outline::Outline;
pub use processor::{Decoded, Processor, Prompt};
pub use section::{Piece, Section, Sections};
pub use stops::Stops;
pub use tool_syntax::{ToolSyntax, tool_syntax};

/// Whom a text is tokenized for.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    /// Work is remembered for equal owners only, so that its timing tells nobody else what was sent.
    pub owner: &'a [&'a [u8]],
    /// The largest request, in tokens. Text that is far longer is refused before all of it is tokenized.
    pub context: usize,
}

impl Scope<'_> {
    /// A prompt that is somewhat too long is still counted, so that its refusal can give the exact figure.
    fn token_limit(&self) -> usize {
        self.context.saturating_add(self.context.max(1024))
    }

    fn too_long(&self) -> Error {
        Error::TooLong { context: self.context, at_least: self.token_limit() }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("the prompt has at least {at_least} tokens, over the context of {context}")]
    TooLong { context: usize, at_least: usize },
    #[error("the model's chat template refused the conversation: {0}")]
    Template(String),
    #[error("image {number} cannot be used: {cause}")]
    Image { number: usize, cause: kvlodge_backend::ImageError },
    #[error("invalid JSON schema: {0}")]
    Schema(String),
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }

    fn invalid(cause: impl ToString) -> Self {
        Self::Invalid(cause.to_string())
    }
}
