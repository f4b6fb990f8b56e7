//! Turns arguments that are bare text between tags into JSON. A string is passed on while it comes.

use super::types::Types;
use super::{CallRules, Finder, Symbol, push_escaped};
use crate::notation::{Frame, Quote};

pub struct TaggedArguments {
    tool: String,
    frame: Frame,
    /// The tags between a key and its value.
    after_key: Vec<&'static str>,
    /// The call's close, after the white space that ends a value.
    padded_close: String,
    finder: Finder,
    place: Place,
    has_entries: bool,
    /// What was read past the call's end.
    pub rest: &'static str,
}

enum Place {
    BeforeKey,
    Key(String),
    Value { types: Types, held: String, is_at_start: bool },
}

impl TaggedArguments {
    pub fn new(tool: String, frame: Frame) -> Self {
        let after_key = frame.after_key.split_inclusive('>').map(str::trim).filter(|tag| !tag.is_empty()).collect();
        let padding = frame.after_value.strip_suffix(frame.after_value.trim_start()).unwrap_or_default();
        let padded_close = format!("{padding}{}", frame.close);
        Self {
            tool,
            frame,
            after_key,
            padded_close,
            finder: Finder::default(),
            place: Place::BeforeKey,
            has_entries: false,
            rest: "",
        }
    }

    /// Says whether the arguments have ended. Their opening brace is the caller's to write.
    pub fn take(&mut self, symbol: Symbol, rules: &CallRules, json: &mut String) -> bool {
        let Frame { before_key, after_key, after_value, close, .. } = self.frame;
        let has_next = match &mut self.place {
            Place::BeforeKey => self.finder.take(symbol, &[&[before_key], &[close]]).delimiter.map(|index| index == 0),
            Place::Key(key) => {
                let found = self.finder.take(symbol, &[&self.after_key[..]]);
                *key += &found.text;
                if found.delimiter.is_some() {
                    let key = std::mem::take(key);
                    self.begin_value(&key, rules, json);
                }
                None
            }
            Place::Value { types, held, is_at_start } => {
                let was_at_start = std::mem::take(is_at_start);
                if was_at_start && symbol.character == '\n' && after_key.ends_with('\n') {
                    return false;
                }
                // A closing tag that neither another argument nor the end follows is part of the value.
                let padded = after_value.trim_end();
                let tag = padded.trim_start();
                let closer = rules.syntax.closer;
                let tagged: [&[&str]; 4] = [&[padded, before_key], &[tag, before_key], &[padded, close], &[tag, close]];
                // The model may leave the last closing tag out, unless it is forced.
                let untagged: [&[&str]; 2] = [&[&self.padded_close, closer], &[close, closer]];
                let ends = if rules.is_forced { tagged.to_vec() } else { [&tagged[..], &untagged].concat() };
                let found = self.finder.take(symbol, &ends);
                if found.delimiter.is_some_and(|index| index >= tagged.len()) {
                    self.rest = closer;
                }
                if types.is_only_string() {
                    push_escaped(json, &found.text);
                } else {
                    *held += &found.text;
                }
                if found.delimiter.is_some() {
                    *json += &if types.is_only_string() { "\"".into() } else { types.read(held) };
                }
                found.delimiter.map(|index| ends[index][1] == before_key)
            }
        };
        match has_next {
            Some(true) => self.place = Place::Key(String::new()),
            Some(false) => json.push('}'),
            None => {}
        }
        has_next == Some(false)
    }

    fn begin_value(&mut self, key: &str, rules: &CallRules, json: &mut String) {
        if self.has_entries {
            *json += ", ";
        }
        self.has_entries = true;
        *json += &Quote::Json.write(key);
        *json += ": ";
        let types = rules.tools.get(&self.tool).map_or(Types::ANY, |types| types.of_key(key));
        if types.is_only_string() {
            json.push('"');
        }
        self.place = Place::Value { types, held: String::new(), is_at_start: true };
    }
}
