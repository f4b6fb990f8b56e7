//! Generated tokens to events: bytes, then characters, then reasoning and tool calls, then stop strings.

use std::sync::Arc;

use kvlodge_backend::{Constraint, Token};

use crate::constraint::Grammar;
use crate::events::Event;
use crate::parser::{Parser, Rules};
use crate::shown::Shown;
use crate::stops::{StopFinder, Stops};
use crate::utf8::Utf8;
use crate::vocabulary::{Piece, Vocabulary};

/// How each choice of one request is generated and read.
#[derive(Clone)]
pub struct Answer {
    vocabulary: Arc<Vocabulary>,
    rules: Arc<Rules>,
    /// The control tokens that the parser must see. The others leave no text.
    markers: Vec<Token>,
    grammar: Option<Grammar>,
}

impl Answer {
    pub(crate) fn new(vocabulary: Arc<Vocabulary>, rules: Rules, grammar: Option<Grammar>) -> Self {
        let pieces = rules.texts().into_iter().flat_map(|text| vocabulary.pieces(text));
        let markers = pieces.filter_map(|piece| if let Piece::Control(token) = piece { Some(token) } else { None });
        let markers = markers.collect();
        Self { vocabulary, rules: Arc::new(rules), markers, grammar }
    }

    pub fn constraint(&self) -> Option<Box<dyn Constraint>> {
        self.grammar.clone().map(|grammar| Box::new(grammar) as _)
    }

    /// About how much memory its grammar holds. Its clones and their constraints share that.
    pub fn grammar_bytes(&self) -> usize {
        self.grammar.as_ref().map_or(0, Grammar::bytes)
    }

    pub fn reader(&self, stops: &Stops) -> Reader {
        Reader {
            vocabulary: self.vocabulary.clone(),
            markers: self.markers.clone(),
            utf8: Utf8::default(),
            stops: StopFinder::new(&stops.among(self.rules.tags())),
            parser: Parser::new(self.rules.clone()),
            shown: Shown::new(stops),
            tokens_owed: 0,
        }
    }
}

/// Reads one choice.
pub struct Reader {
    vocabulary: Arc<Vocabulary>,
    markers: Vec<Token>,
    utf8: Utf8,
    /// For the stop strings that name a tag, which the parser would take away.
    stops: StopFinder,
    parser: Parser,
    shown: Shown,
    /// How many more must come before a stop string counts.
    tokens_owed: usize,
}

impl Reader {
    /// As in vLLM, a stop string then counts only if it ends after that many tokens, wherever it began.
    pub fn with_min_tokens(self, tokens: usize) -> Self {
        Self { tokens_owed: tokens, ..self }
    }

    pub fn push(&mut self, token: Token) -> Vec<Event> {
        if self.is_done() {
            return Vec::new();
        }
        let is_early = self.tokens_owed > 0;
        self.tokens_owed = self.tokens_owed.saturating_sub(1);
        self.stops.is_passing = is_early;
        self.shown.pass_stops(is_early);
        let vocabulary = self.vocabulary.clone();
        let bytes = vocabulary.bytes(token);
        if self.markers.contains(&token) {
            self.end_text();
            let marker = self.utf8.push(bytes);
            if !self.is_done() {
                self.stops.push_control(&marker);
            }
            if !self.is_done() {
                self.parser.push_control(&marker);
            }
        } else if !vocabulary.is_control(token) && !vocabulary.end_tokens().contains(&token) {
            let text = self.utf8.push(bytes);
            self.parser.push(&self.stops.push(&text));
        }
        self.show();
        self.shown.take_events()
    }

    /// Gives what was held back. `is_out_of_tokens` is false where the model ended the answer.
    pub fn finish(&mut self, is_out_of_tokens: bool) -> Vec<Event> {
        if !self.is_done() {
            self.end_text();
        }
        self.parser.finish(is_out_of_tokens || self.stops.found().is_some());
        self.show();
        self.shown.finish();
        self.shown.take_events()
    }

    fn show(&mut self) {
        for event in self.parser.take_events() {
            self.shown.push(event);
        }
    }

    /// Neither a character nor a tag goes on past a control token.
    fn end_text(&mut self) {
        let rest = self.stops.push(self.utf8.finish()) + &self.stops.finish();
        self.parser.push(&rest);
    }

    /// A stop string came, or the only tool call that was allowed is complete.
    pub fn is_done(&self) -> bool {
        self.stop_string().is_some() || self.parser.is_done()
    }

    pub fn stop_string(&self) -> Option<&str> {
        self.shown.stop_string().or(self.stops.found())
    }

    /// How many calls have begun.
    pub fn tool_calls(&self) -> usize {
        self.shown.tool_calls()
    }

    /// Where the next token starts in the generated text, in characters.
    pub fn offset(&self) -> usize {
        self.utf8.characters()
    }
}
