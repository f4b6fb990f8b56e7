//! Reads a call that is a name, and then each argument's key and value.

use super::literal::Literal;
use super::tags::TaggedArguments;
use super::{CallRules, Scanned, Symbol};
use crate::notation::Quote;
use crate::syntax::{Layout, Pairs};

/// A tool's name and what stands before it are shorter.
const MAX_HEAD_BYTES: usize = 512;

pub struct PairsCall {
    pairs: Pairs,
    /// All that was read, until the name is known.
    text: String,
    lead_bytes: usize,
    arguments: Option<Arguments>,
}

enum Arguments {
    Tagged(TaggedArguments),
    Literal(Literal),
}

impl PairsCall {
    pub fn new(lead: String, pairs: Pairs) -> Self {
        Self { pairs, lead_bytes: lead.len(), text: lead, arguments: None }
    }

    pub fn unread(self) -> String {
        self.text
    }

    pub fn take(&mut self, symbol: Symbol, rules: &CallRules) -> Scanned {
        let mut scanned = Scanned::default();
        match &mut self.arguments {
            None => return self.take_head(symbol, rules),
            Some(Arguments::Tagged(arguments)) => {
                scanned.ended = arguments.take(symbol, rules, &mut scanned.arguments);
                scanned.rest = arguments.rest.to_owned();
            }
            Some(Arguments::Literal(literal)) => {
                scanned.ended = literal.take(symbol, &mut scanned.arguments);
                scanned.rest = std::mem::take(&mut literal.rest);
            }
        }
        scanned
    }

    fn take_head(&mut self, symbol: Symbol, rules: &CallRules) -> Scanned {
        let end = self.text.len();
        self.text.push(symbol.character);
        if end - self.lead_bytes > MAX_HEAD_BYTES {
            return self.give_up();
        }
        let is_list = rules.syntax.layout == Layout::List;
        let is_padding = |character: char| character.is_whitespace() || (is_list && character == '[');
        let head = self.text[self.lead_bytes..].trim_start_matches(is_padding);
        if self.pairs.before_name.starts_with(head) {
            return Scanned::default();
        }
        let Some(rest) = head.strip_prefix(self.pairs.before_name) else { return self.give_up() };
        if !rules.syntax.ends_name(symbol.character) {
            return Scanned::default();
        }
        let name = rest[..rest.len() - symbol.character.len_utf8()].trim().to_owned();
        let is_bare = self.pairs.arguments.quote == Quote::Bare;
        let has_arguments = is_bare || self.pairs.arguments.object.open.starts_with(symbol.character);
        // Prose about the opener has spaces, and few names have.
        let is_name = rules.tools.contains_key(&name) || !(name.is_empty() || name.contains(char::is_whitespace));
        if !is_name || !has_arguments {
            return self.give_up();
        }

        self.text.clear();
        self.arguments = Some(if is_bare {
            Arguments::Tagged(TaggedArguments::new(name.clone(), self.pairs.arguments.object))
        } else {
            Arguments::Literal(Literal::new(self.pairs.arguments.quote))
        });
        let mut scanned = self.take(symbol, rules);
        if is_bare {
            scanned.arguments.insert(0, '{');
        }
        Scanned { name: Some(name), ..scanned }
    }

    fn give_up(&mut self) -> Scanned {
        Scanned { not_a_call: Some(std::mem::take(&mut self.text)), ..Scanned::default() }
    }
}
