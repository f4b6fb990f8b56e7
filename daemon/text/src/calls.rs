//! Reads one tool call. Its arguments are passed on as they come, once its name is known.

use serde_json::{Map, Value};

use crate::json::parse_json;
use crate::parser::CallRules;
use crate::python::dumps;
use crate::style::{ARGS, CALL_ID, CallFormat};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

/// What one character brought.
#[derive(Default)]
pub struct Scanned {
    pub name: Option<String>,
    pub arguments: String,
    pub ended: bool,
    /// All that was read, which has turned out to be content.
    pub not_a_call: Option<String>,
}

#[derive(Clone, Copy)]
enum Place {
    BeforeObject,
    /// In the call's object, before any object inside it.
    Head {
        start: usize,
    },
    /// In an object whose name does not come first. It is read when it is whole.
    Unordered {
        start: usize,
    },
    /// They end when the nesting is back to this depth.
    Arguments {
        depth: usize,
    },
    AfterArguments,
}

pub struct CallScanner {
    /// All that was read, until the name is known.
    text: String,
    opener_bytes: usize,
    place: Place,
    nesting: Nesting,
}

impl CallScanner {
    pub fn new(opener: String) -> Self {
        Self { opener_bytes: opener.len(), text: opener, place: Place::BeforeObject, nesting: Nesting::default() }
    }

    /// The text of a call that ends before its name is known.
    pub fn unread(self) -> String {
        self.text
    }

    /// With no opener to go by, what was read may also be the beginning of an answer in JSON.
    pub fn may_be_call(&self, rules: &CallRules) -> bool {
        let compact = |text: &str| text.split_whitespace().collect::<String>();
        let read = compact(self.text.trim_end_matches(char::REPLACEMENT_CHARACTER));
        let may_call = |name: &String| {
            let entry = compact(&format!(r#""name":"{name}""#));
            read.strip_prefix('{').is_none_or(|entries| entry.starts_with(entries) || entries.contains(&entry))
        };
        rules.format != CallFormat::Bare || rules.names.iter().any(may_call)
    }

    pub fn take(&mut self, character: char, rules: &CallRules) -> Scanned {
        match self.place {
            Place::BeforeObject => self.take_before_object(character, rules),
            Place::Head { start } | Place::Unordered { start } => {
                self.nesting.take(character);
                self.text.push(character);
                self.take_in_object(start, character, rules)
            }
            Place::Arguments { depth } => {
                self.nesting.take(character);
                if self.nesting.depth == depth {
                    self.place = Place::AfterArguments;
                }
                Scanned { arguments: character.into(), ended: self.nesting.depth == 0, ..Scanned::default() }
            }
            Place::AfterArguments => {
                self.nesting.take(character);
                Scanned { ended: self.nesting.depth == 0, ..Scanned::default() }
            }
        }
    }

    fn take_before_object(&mut self, character: char, rules: &CallRules) -> Scanned {
        let start = self.text.len();
        self.text.push(character);
        let is_named = matches!(rules.format, CallFormat::Named { .. });
        if character != '{' {
            let may_precede =
                is_named || character.is_whitespace() || (character == '[' && rules.format == CallFormat::Listed);
            return if may_precede { Scanned::default() } else { self.give_up() };
        }
        self.nesting.take(character);
        if !is_named {
            self.place = Place::Head { start };
            return Scanned::default();
        }
        let head = self.text[self.opener_bytes..start].trim();
        match head.strip_suffix(ARGS).unwrap_or(head).split(CALL_ID).next() {
            Some(name) if !name.is_empty() => self.begin(name.to_owned()),
            _ => self.give_up(),
        }
    }

    fn take_in_object(&mut self, start: usize, character: char, rules: &CallRules) -> Scanned {
        if self.nesting.depth == 0 {
            let object = parse_json(&self.text[start..]).unwrap_or_default();
            let Some(name) = name(&object, rules) else { return self.give_up() };
            let arguments = match ARGUMENT_KEYS.iter().find_map(|key| object.get(*key)) {
                None | Some(Value::Null) => "{}".to_owned(),
                Some(Value::String(text)) => text.clone(),
                Some(other) => dumps(other),
            };
            return Scanned { name: Some(name), arguments, ended: true, not_a_call: None };
        }
        if character == '{' && !self.nesting.in_string && matches!(self.place, Place::Head { .. }) {
            let head: Map<_, _> = parse_json(&format!("{}}}}}", &self.text[start..])).unwrap_or_default();
            let opens_arguments = head.keys().next_back().is_some_and(|key| ARGUMENT_KEYS.contains(&key.as_str()));
            match name(&head, rules) {
                Some(name) if opens_arguments => return self.begin(name),
                _ => self.place = Place::Unordered { start },
            }
        }
        Scanned::default()
    }

    /// The brace that opens the arguments has just been read.
    fn begin(&mut self, name: String) -> Scanned {
        self.text.clear();
        self.place = Place::Arguments { depth: self.nesting.depth - 1 };
        Scanned { name: Some(name), arguments: "{".into(), ..Scanned::default() }
    }

    fn give_up(&mut self) -> Scanned {
        Scanned { not_a_call: Some(std::mem::take(&mut self.text)), ..Scanned::default() }
    }
}

/// With no opener to go by, only a tool's name tells a call from an answer in JSON.
fn name(object: &Map<String, Value>, rules: &CallRules) -> Option<String> {
    let name = object.get("name")?.as_str().filter(|name| !name.is_empty())?;
    (rules.format != CallFormat::Bare || rules.names.iter().any(|known| known == name)).then(|| name.to_owned())
}

/// How many JSON objects are open.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    fn take(&mut self, character: char) {
        match character {
            _ if self.escaped => self.escaped = false,
            '\\' if self.in_string => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            '{' if !self.in_string => self.depth += 1,
            '}' if !self.in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}
