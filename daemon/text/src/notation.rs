//! The ways in which templates write a value: as JSON, as Python does, or in a notation of the model's own.

use std::fmt::Write;

use serde_json::{Map, Value};

use crate::python::dumps;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Notation {
    pub quote: Quote,
    /// True, false and null.
    pub words: [&'static str; 3],
    /// A list has square brackets, and the separator of an object.
    pub object: Frame,
    pub quotes_keys: bool,
    /// Without regard to case, as Jinja's `dictsort` does.
    pub sorts_keys: bool,
}

/// How a string is set off.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Quote {
    Json,
    /// Single quotes, with a backslash before a quote, a backslash or a line end.
    Single,
    /// As Python's `repr`.
    Repr,
    /// This text on both sides, and nothing is escaped.
    Raw(&'static str),
    /// Not at all, so only a schema tells `1` from `"1"`.
    Bare,
}

/// The text around an object's keys and values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Frame {
    pub open: &'static str,
    pub before_key: &'static str,
    pub after_key: &'static str,
    pub after_value: &'static str,
    pub separator: &'static str,
    pub close: &'static str,
}

pub const BRACES: Frame =
    Frame { open: "{", before_key: "", after_key: ": ", after_value: "", separator: ", ", close: "}" };
pub const JSON: Notation = Notation {
    quote: Quote::Json,
    words: ["true", "false", "null"],
    object: BRACES,
    quotes_keys: true,
    sorts_keys: false,
};
pub const PYTHON: Notation = Notation { quote: Quote::Repr, words: ["True", "False", "None"], ..JSON };

impl Notation {
    pub fn write(&self, value: &Value) -> String {
        let [yes, no, null] = self.words;
        match value {
            Value::Bool(true) => yes.into(),
            Value::Bool(false) => no.into(),
            Value::Null => null.into(),
            Value::Number(_) => dumps(value),
            Value::String(text) => self.quote.write(text),
            Value::Array(items) => {
                let items: Vec<_> = items.iter().map(|item| self.write(item)).collect();
                format!("[{}]", items.join(self.object.separator))
            }
            Value::Object(entries) => self.write_object(entries, |value| self.write(value)),
        }
    }

    pub fn write_object(&self, entries: &Map<String, Value>, write_value: impl Fn(&Value) -> String) -> String {
        let Frame { open, before_key, after_key, after_value, separator, close } = self.object;
        let write_entry = |(key, value): (&String, &Value)| {
            let key = if self.quotes_keys { self.quote.write(key) } else { key.clone() };
            format!("{before_key}{key}{after_key}{}{after_value}", write_value(value))
        };
        let entries: Vec<_> = self.in_order(entries).into_iter().map(write_entry).collect();
        format!("{open}{}{close}", entries.join(separator))
    }

    pub fn in_order<'a>(&self, entries: &'a Map<String, Value>) -> Vec<(&'a String, &'a Value)> {
        let mut entries: Vec<_> = entries.iter().collect();
        if self.sorts_keys {
            entries.sort_by_cached_key(|(key, _)| key.to_lowercase());
        }
        entries
    }
}

impl Quote {
    /// The text on both sides of a string in which nothing is escaped.
    pub fn mark(self) -> Option<&'static str> {
        if let Self::Raw(mark) = self { Some(mark) } else { None }
    }

    pub fn write(self, text: &str) -> String {
        match self {
            Self::Json => Value::from(text).to_string(),
            Self::Raw(mark) => format!("{mark}{text}{mark}"),
            Self::Bare => text.into(),
            Self::Repr if text.contains('\'') && !text.contains('"') => self.escape(text, '"'),
            Self::Single | Self::Repr => self.escape(text, '\''),
        }
    }

    fn escape(self, text: &str, quote: char) -> String {
        let mut escaped = String::from(quote);
        for character in text.chars() {
            let is_unprintable = character.is_control() || (character.is_whitespace() && character != ' ');
            match character {
                '\n' => escaped += "\\n",
                '\r' => escaped += "\\r",
                _ if character == quote || character == '\\' => escaped.extend(['\\', character]),
                _ if self != Self::Repr || !is_unprintable => escaped.push(character),
                '\t' => escaped += "\\t",
                ..='\u{ff}' => _ = write!(escaped, "\\x{:02x}", u32::from(character)),
                _ => _ = write!(escaped, "\\u{:04x}", u32::from(character)),
            }
        }
        escaped.push(quote);
        escaped
    }
}
