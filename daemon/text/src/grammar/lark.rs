//! The text of a grammar in llguidance's dialect of Lark.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::json;

use crate::Error;
use crate::vocabulary::{Piece, Vocabulary};

pub const ANY_TEXT: &str = "/(?s:.*)/";
/// Bounds the work of writing a grammar, which alternatives can multiply.
const MAX_WORK_BYTES: usize = 4 << 20;

pub struct Lark<'a> {
    vocabulary: &'a Vocabulary,
    text: String,
    /// By their bodies.
    names: HashMap<String, String>,
    count: usize,
    work: usize,
}

impl<'a> Lark<'a> {
    pub fn new(vocabulary: &'a Vocabulary) -> Self {
        Self { vocabulary, text: String::new(), names: HashMap::new(), count: 0, work: 0 }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.text)
    }

    pub fn spend(&mut self, bytes: usize) -> Result<(), Error> {
        self.work += bytes;
        if self.work + self.text.len() > MAX_WORK_BYTES {
            return Err(Error::Schema("it is too large or complex".into()));
        }
        Ok(())
    }

    /// For a rule that is defined later.
    pub fn new_name(&mut self) -> String {
        self.count += 1;
        format!("rule_{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        _ = writeln!(self.text, "{name}: {body}");
    }

    /// Gives its name.
    pub fn rule(&mut self, body: String) -> String {
        self.named(body, str::to_owned)
    }

    /// A rule that the lexer matches as a whole. Its body has only text, patterns and other terminals.
    pub fn terminal(&mut self, body: &str) -> String {
        self.named(format!("({body})"), str::to_uppercase)
    }

    fn named(&mut self, body: String, spell: fn(&str) -> String) -> String {
        let key = format!("{} {body}", spell("rule"));
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        let name = spell(&self.new_name());
        self.define(&name, &body);
        self.names.insert(key, name.clone());
        name
    }

    /// A syntax's own text. Text of a grammar never matches a control token, which is named by its id.
    pub fn markup(&self, text: &str) -> String {
        let spell = |piece| match piece {
            Piece::Text(text) => literal(text),
            Piece::Control(token) => format!("<[{token}]>"),
        };
        let pieces: Vec<_> = self.vocabulary.pieces(text).into_iter().map(spell).collect();
        if pieces.is_empty() { literal("") } else { pieces.join(" ") }
    }

    /// Text that matches `pattern`, and then `closer`, which that text does not hold.
    pub fn until(&mut self, pattern: &str, closer: &str) -> String {
        let pieces = self.vocabulary.pieces(closer);
        if let Some(Piece::Control(_)) = pieces.first() {
            return format!("{} {}", self.terminal(pattern), self.markup(closer));
        }
        // The lexer does not go back, so it must read the closer's text as part of the same terminal.
        let first = if let Some(Piece::Text(text)) = pieces.first() { *text } else { "" };
        let inside = self.without(pattern, &literal(closer.trim()));
        let closed = self.terminal(&format!("{inside} {}", literal(first)));
        format!("{closed} {}", self.markup(&closer[first.len()..]))
    }

    /// A terminal for what matches `pattern` and nowhere holds `unwanted`.
    pub fn without(&mut self, pattern: &str, unwanted: &str) -> String {
        let holding = self.terminal(&format!("{ANY_TEXT} {unwanted} {ANY_TEXT}"));
        self.terminal(&format!("({pattern}) & ~{holding}"))
    }
}

/// Only ordinary tokens can spell it.
pub fn literal(text: &str) -> String {
    json!(text).to_string().replace('\u{7f}', "\\u007f")
}
