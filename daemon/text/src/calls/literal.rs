//! Turns a literal into JSON while it comes: Python's, JSON's own, or one with bare keys and a quote of its own.
//!
//! Whatever it is given, what it has written when it ends is valid JSON.

use serde_json::Number;

use super::Symbol;
use super::quoted::Quoted;
use crate::notation::{JSON, PYTHON, Quote};

pub struct Literal {
    /// Of the outermost object's strings. Quotes of more than one character are the same at any depth.
    quote: Quote,
    /// The innermost is last.
    open: Vec<Container>,
    place: Place,
    /// A key or value without quotes, so far.
    word: String,
    string: Option<Quoted>,
    /// It had a value that is no literal, and was read as a string.
    has_bare_text: bool,
    /// What was read past the end.
    pub rest: String,
}

struct Container {
    close: char,
    is_object: bool,
    is_empty: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Key,
    AfterKey,
    Value,
    AfterValue,
}

impl Literal {
    pub fn new(quote: Quote) -> Self {
        Self {
            quote,
            open: Vec::new(),
            place: Place::Value,
            word: String::new(),
            string: None,
            has_bare_text: false,
            rest: String::new(),
        }
    }

    /// Gives `None` unless all of `text` is one of Python's words, a list or a dictionary.
    pub fn to_json(text: &str) -> Option<String> {
        if !text.starts_with(['[', '{']) {
            return json_word(text).map(str::to_owned);
        }
        let mut literal = Self::new(Quote::Repr);
        let mut json = String::new();
        let mut characters = text.chars();
        let has_ended = characters.any(|character| literal.take(character.into(), &mut json));
        (has_ended && characters.as_str().is_empty() && !literal.has_bare_text).then_some(json)
    }

    /// The first character is an opening bracket. Says whether that has been closed.
    pub fn take(&mut self, symbol: Symbol, json: &mut String) -> bool {
        if let Some(string) = &mut self.string {
            let Some(after) = string.take(symbol, json) else { return false };
            self.string = None;
            let mut characters = after.chars();
            let has_ended = characters.any(|character| self.take(character.into(), json));
            self.rest = characters.collect();
            return has_ended;
        }
        let character = symbol.character;
        let closes = self.open.last().is_some_and(|innermost| innermost.close == character);
        match (self.place, character) {
            _ if self.word.is_empty() && character.is_whitespace() => {}
            _ if closes => return self.close(json),
            (Place::Key | Place::AfterKey, _) if character == self.key_end() => self.end_key(json),
            (_, ',') => {
                self.end_item(json);
                self.place = if self.is_in_object() { Place::Key } else { Place::Value };
            }
            (Place::Value, '{' | '[' | '(') if self.word.is_empty() => self.begin_container(character, json),
            (Place::Key | Place::Value, _) => self.take_in_word(symbol, json),
            (Place::AfterKey | Place::AfterValue, _) => self.has_bare_text = true,
        }
        false
    }

    fn is_in_object(&self) -> bool {
        self.open.last().is_some_and(|innermost| innermost.is_object)
    }

    fn key_end(&self) -> char {
        if self.open.last().is_some_and(|innermost| innermost.close == ')') { '=' } else { ':' }
    }

    fn take_in_word(&mut self, symbol: Symbol, json: &mut String) {
        self.word.push(symbol.character);
        let is_argument = self.open.len() == 1 && self.place == Place::Value;
        let string = match (self.quote.mark(), self.word.as_str()) {
            (Some(mark), word) if word == mark && mark.len() > 1 => Quoted::marked(mark, symbol),
            (Some(mark), word) if word == mark && is_argument => Quoted::unescaped(symbol.character),
            (_, "'" | "\"") => Quoted::escaped(symbol.character),
            _ => return,
        };
        self.word.clear();
        self.begin_item(json);
        json.push('"');
        self.string = Some(string);
        self.place = if self.place == Place::Key { Place::AfterKey } else { Place::AfterValue };
    }

    /// Writes the comma before a key, or before an item of a list.
    fn begin_item(&mut self, json: &mut String) {
        let Some(innermost) = self.open.last_mut() else { return };
        if innermost.is_object && self.place != Place::Key {
            return;
        }
        if !innermost.is_empty {
            *json += ", ";
        }
        innermost.is_empty = false;
    }

    fn begin_container(&mut self, bracket: char, json: &mut String) {
        self.begin_item(json);
        // The outermost parentheses are a call's, and the others a tuple's.
        let is_object = bracket == '{' || (bracket == '(' && self.open.is_empty());
        let close = match bracket {
            '{' => '}',
            '[' => ']',
            _ => ')',
        };
        self.open.push(Container { close, is_object, is_empty: true });
        json.push(if is_object { '{' } else { '[' });
        self.place = if is_object { Place::Key } else { Place::Value };
    }

    fn end_key(&mut self, json: &mut String) {
        if self.place == Place::Key {
            self.begin_item(json);
            *json += &Quote::Json.write(std::mem::take(&mut self.word).trim());
        }
        *json += ": ";
        self.place = Place::Value;
    }

    /// A key with no value gets null.
    fn end_item(&mut self, json: &mut String) {
        if self.place == Place::AfterKey || (self.place == Place::Key && !self.word.is_empty()) {
            self.has_bare_text = true;
            self.end_key(json);
        }
        if self.place != Place::Value || (self.word.is_empty() && !self.is_in_object()) {
            return;
        }
        self.begin_item(json);
        let word = std::mem::take(&mut self.word);
        let word = if word.is_empty() { "null" } else { word.trim() };
        match json_word(word) {
            Some(known) => *json += known,
            None => {
                self.has_bare_text = true;
                *json += &Quote::Json.write(word);
            }
        }
    }

    fn close(&mut self, json: &mut String) -> bool {
        self.end_item(json);
        json.push(if self.is_in_object() { '}' } else { ']' });
        self.open.pop();
        self.place = Place::AfterValue;
        self.open.is_empty()
    }
}

/// A number keeps its digits.
fn json_word(word: &str) -> Option<&str> {
    let known = JSON.words.into_iter().zip(PYTHON.words).find(|(json, python)| word == *json || word == *python);
    known.map(|(json, _)| json).or_else(|| word.parse::<Number>().is_ok().then_some(word))
}
