//! Holds each choice to a compiled grammar, token by token.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Weak};
use std::thread;

use kvlodge_backend::{Constraint, Mask, Token};
use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use parking_lot::Mutex;

use crate::vocabulary::Vocabulary;

/// A model that reasons may do so freely first.
#[derive(Clone, Copy)]
pub enum Phase {
    /// `lead` is white space that comes before the opening tag.
    MayThink {
        lead: Option<Token>,
        open: Token,
        close: Token,
    },
    Opening {
        open: Token,
        close: Token,
    },
    Thinking {
        close: Token,
    },
    Answering,
}

/// A place in a grammar. Clones share the lexer, which is most of a grammar's memory.
#[derive(Clone)]
struct Position {
    matcher: Matcher,
    /// The tokens that may come next, once they are known.
    allowed: Option<Result<SimpleVob, String>>,
}

impl Position {
    fn allowed(&mut self) -> Result<&SimpleVob, String> {
        let compute = || self.matcher.compute_mask().map_err(|cause| explain(&cause));
        self.allowed.get_or_insert_with(compute).as_ref().map_err(String::clone)
    }
}

/// A thread that finds the next tokens while the model computes. Where it has not begun, the caller finds them itself.
#[derive(Clone)]
pub struct Lookahead(Sender<Weak<Mutex<Position>>>);

impl Lookahead {
    pub fn start() -> Self {
        let (sender, positions) = channel::<Weak<Mutex<Position>>>();
        let work = move || positions.iter().filter_map(|weak| weak.upgrade()).for_each(|one| _ = one.lock().allowed());
        _ = thread::Builder::new().name("grammars".into()).spawn(work);
        Self(sender)
    }
}

/// Clones share their position until they take a token, so a choice that waits holds nothing of its own.
#[derive(Clone)]
pub struct Grammar {
    position: Arc<Mutex<Position>>,
    phase: Phase,
    bytes: usize,
    vocabulary: Arc<Vocabulary>,
    lookahead: Lookahead,
}

impl Grammar {
    /// Refuses a grammar that nothing satisfies, before its request is taken.
    pub fn new(
        matcher: Matcher,
        bytes: usize,
        phase: Phase,
        vocabulary: Arc<Vocabulary>,
        lookahead: Lookahead,
    ) -> Result<Self, String> {
        let mut position = Position { matcher, allowed: None };
        position.allowed()?;
        Ok(Self { position: Arc::new(Mutex::new(position)), phase, bytes, vocabulary, lookahead })
    }

    pub fn allows_thinking(&self) -> bool {
        !matches!(self.phase, Phase::Answering)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Says whether the output is complete.
    fn advance(&mut self, token: Token) -> Result<bool, String> {
        if Arc::strong_count(&self.position) > 1 {
            let own = self.position.lock().clone();
            self.position = Arc::new(Mutex::new(own));
        }
        let mut position = self.position.lock();
        position.allowed = None;
        position.matcher.consume_token(token).map_err(|cause| explain(&cause))?;
        let is_complete = position.matcher.is_stopped();
        drop(position);
        if !is_complete {
            _ = self.lookahead.0.send(Arc::downgrade(&self.position));
        }
        Ok(is_complete)
    }
}

impl Constraint for Grammar {
    fn mask(&mut self, vocabulary: usize) -> Result<Mask, String> {
        let words = vocabulary.div_ceil(32);
        let mut mask = match self.phase {
            Phase::Thinking { .. } => {
                let mut mask = vec![u32::MAX; words];
                for &end in self.vocabulary.end_tokens() {
                    if let Some(word) = mask.get_mut(end as usize / 32) {
                        *word &= !(1 << (end % 32));
                    }
                }
                mask
            }
            Phase::MayThink { lead, open, .. } => {
                let mut allowed = self.position.lock().allowed()?.clone();
                lead.into_iter().chain([open]).for_each(|token| allowed.allow_token(token));
                allowed.as_slice().to_vec()
            }
            Phase::Opening { open, .. } => {
                let mut allowed = SimpleVob::alloc(open as usize + 1);
                allowed.allow_token(open);
                allowed.as_slice().to_vec()
            }
            Phase::Answering => self.position.lock().allowed()?.as_slice().to_vec(),
        };
        // The model's table may be longer or shorter than the tokenizer's, and may end within a word.
        mask.resize(words, 0);
        if let Some(last) = mask.last_mut() {
            *last &= u32::MAX >> (words * 32 - vocabulary);
        }
        Ok(mask)
    }

    fn accept(&mut self, token: Token) -> Result<bool, String> {
        match self.phase {
            Phase::MayThink { lead, open, close } if Some(token) == lead => self.phase = Phase::Opening { open, close },
            Phase::MayThink { open, close, .. } if token == open => self.phase = Phase::Thinking { close },
            Phase::Opening { close, .. } => self.phase = Phase::Thinking { close },
            Phase::Thinking { close } if token == close => self.phase = Phase::Answering,
            Phase::Thinking { .. } => {}
            Phase::MayThink { .. } | Phase::Answering => {
                self.phase = Phase::Answering;
                return self.advance(token);
            }
        }
        Ok(false)
    }
}

/// The rest of llguidance's message quotes the grammar, or speaks of options that a client cannot set.
pub fn explain(cause: &impl ToString) -> String {
    const EXHAUSTED: [&str; 4] = ["Current row has", "Too many items", "too many expressions", "too many states"];
    let text = cause.to_string();
    let line = text.lines().next().unwrap_or_default().trim_end_matches(':');
    match line.rsplit_once("failed to compile JSON schema: ").map_or(line, |(_, cause)| cause) {
        "NoExtensionBias" => "nothing satisfies it".into(),
        cause @ "regex parse error" => match text.lines().rev().find_map(|line| line.strip_prefix("error: ")) {
            Some(reason) => format!("{cause}: {reason:.300}"),
            None => cause.into(),
        },
        cause if cause.starts_with("panic") => "it is too large or complex".into(),
        cause if cause.starts_with("oneOf") => "the choices of `oneOf` may overlap: use `anyOf`".into(),
        cause if cause.starts_with("Unable to determine if regex") => "its patterns are too complex".into(),
        cause if EXHAUSTED.iter().any(|words| cause.contains(words)) => {
            "its alternatives are over the limit of the work for one token".into()
        }
        cause => format!("{cause:.300}"),
    }
}
