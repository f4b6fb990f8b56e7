//! Describes a way of writing tool calls. The parser, the grammar of forced calls and the probe of a template all
//! follow from this description.
//!
//! Its texts have their white space as the template writes it. A grammar holds to that, and the parser does not.

use serde_json::{Value, json};

use crate::notation::Notation;
use crate::python::dumps;

/// Mistral's templates raise unless an id is nine letters or digits.
pub const SAMPLE_ID: &str = "123456789";
/// Stands between a call's name and its id. A model may write one though its template does not.
pub const CALL_ID: &str = "[CALL_ID]";

#[derive(Clone, Copy)]
pub struct CallSyntax {
    /// What comes before each call, or before the list of them.
    pub opener: &'static str,
    /// What the model may write in its place. It is read, and never written.
    pub other_opener: Option<&'static str>,
    pub closer: &'static str,
    /// White space after the opener and before the closer.
    pub padding: &'static str,
    pub separator: &'static str,
    pub layout: Layout,
    pub call: Call,
    /// The token that the model writes after its calls, if that is not the end of any other turn.
    pub end_token: Option<&'static str>,
    pub needs_short_ids: bool,
    /// False where the template asks for this syntax, but leaves earlier calls out.
    pub is_written_by_template: bool,
}

/// How the calls of one turn stand together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Each has its own opener and closer.
    Each,
    /// They are in square brackets, between one opener and one closer.
    List,
    /// A call is the whole answer. The template writes no opener, though the model may.
    Alone,
    /// A call is the last message of a turn that has channels, and its opener is in that message's header.
    Message,
}

/// One call.
#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "it is built in constants, which cannot have a box")]
pub enum Call {
    /// A JSON object that holds the name and the arguments.
    Object { arguments_key: &'static str },
    /// The name, perhaps an id, and the arguments as a JSON object.
    Named { has_id: bool, before_arguments: &'static str },
    /// The name, and then each argument's key and value.
    Pairs(Pairs),
}

#[derive(Clone, Copy)]
pub struct Pairs {
    pub before_name: &'static str,
    /// The model sometimes leaves the opener out, so `before_name` starts a call too.
    pub may_lack_opener: bool,
    /// Of the arguments together, and of each that is neither a list nor an object.
    pub arguments: Notation,
    pub lists: Notation,
    pub objects: Notation,
}

impl CallSyntax {
    /// Each call is a name and its arguments. `opener` is this syntax's own, which the caller may have marked.
    pub fn write(&self, opener: &str, calls: &[(&str, Value)]) -> String {
        let Self { closer, padding, separator, .. } = self;
        let calls = calls.iter().map(|(name, arguments)| self.call.write(name, arguments));
        let wrap = |text: String| format!("{opener}{padding}{text}{padding}{closer}");
        match self.layout {
            Layout::Each | Layout::Message => Vec::from_iter(calls.map(wrap)).join(separator),
            Layout::List => wrap(format!("[{}]", Vec::from_iter(calls).join(separator))),
            Layout::Alone => Vec::from_iter(calls).join(separator),
        }
    }

    /// Every text in which a tokenizer may have a control token.
    pub fn texts(&self) -> Vec<&'static str> {
        let mut texts = vec![self.opener, self.closer];
        texts.extend(self.other_opener);
        match self.call {
            Call::Object { .. } => {}
            Call::Named { before_arguments, .. } => texts.extend([CALL_ID, before_arguments]),
            Call::Pairs(pairs) => {
                let frame = pairs.arguments.object;
                texts.extend([pairs.before_name, frame.before_key, frame.after_key, frame.after_value, frame.close]);
                texts.extend(pairs.arguments.quote.mark());
            }
        }
        texts
    }

    /// Whether the character would end a tool's name.
    pub fn ends_name(&self, character: char) -> bool {
        match self.call {
            Call::Named { .. } if self.layout == Layout::Message => character == '<' || character.is_whitespace(),
            Call::Object { .. } | Call::Named { .. } => false,
            Call::Pairs(pairs) => {
                let frame = pairs.arguments.object;
                character == '\n' || [frame.open, frame.before_key].iter().any(|text| text.starts_with(character))
            }
        }
    }
}

impl Call {
    fn write(&self, name: &str, arguments: &Value) -> String {
        match *self {
            Self::Object { arguments_key } => dumps(&json!({"name": name, arguments_key: arguments})),
            Self::Named { has_id, before_arguments } => {
                let id = if has_id { format!("{CALL_ID}{SAMPLE_ID}") } else { String::new() };
                format!("{name}{id}{before_arguments}{}", dumps(arguments))
            }
            Self::Pairs(pairs) => format!("{}{name}{}", pairs.before_name, pairs.write_arguments(arguments)),
        }
    }
}

impl Pairs {
    pub fn write_arguments(&self, arguments: &Value) -> String {
        let entries = arguments.as_object().cloned().unwrap_or_default();
        self.arguments.write_object(&entries, |value| self.notation_of(value).write(value))
    }

    pub fn notation_of(&self, argument: &Value) -> Notation {
        match argument {
            Value::Array(_) => self.lists,
            Value::Object(_) => self.objects,
            _ => self.arguments,
        }
    }
}
