//! Reads a call whose arguments are JSON. They are passed on as they come, once its name is known.

use serde_json::{Map, Value};

use super::{CallRules, Scanned};
use crate::json::parse_json;
use crate::python::dumps;
use crate::syntax::{CALL_ID, Call, Layout};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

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

pub struct JsonCall {
    /// All that was read, until the name is known.
    text: String,
    opener_bytes: usize,
    /// Where the name came before all of this.
    name: Option<String>,
    place: Place,
    nesting: Nesting,
}

impl JsonCall {
    pub fn new(opener: String, name: Option<String>) -> Self {
        Self { opener_bytes: opener.len(), text: opener, name, place: Place::BeforeObject, nesting: Nesting::default() }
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
        rules.syntax.layout != Layout::Alone || rules.tools.keys().any(may_call)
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
        if character != '{' {
            let is_in_name = self.name.is_none() && matches!(rules.syntax.call, Call::Named { .. });
            let opens_list = character == '[' && rules.syntax.layout == Layout::List;
            let may_precede = is_in_name || opens_list || character.is_whitespace();
            return if may_precede { Scanned::default() } else { self.give_up() };
        }
        self.nesting.take(character);
        let Call::Named { before_arguments, .. } = rules.syntax.call else {
            self.place = Place::Head { start };
            return Scanned::default();
        };
        let head = self.text[self.opener_bytes..start].trim();
        let head = head.strip_suffix(before_arguments).unwrap_or(head);
        let written = head.split(CALL_ID).next().unwrap_or(head);
        let name = self.name.take().unwrap_or_else(|| written.to_owned());
        if name.is_empty() { self.give_up() } else { self.begin(name) }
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
            return Scanned { name: Some(name), arguments, ended: true, ..Scanned::default() };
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
    (rules.syntax.layout != Layout::Alone || rules.tools.contains_key(name)).then(|| name.to_owned())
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
