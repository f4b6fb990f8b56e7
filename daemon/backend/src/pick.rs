//! What the engine wants of a row of logits, said so that a GPU can work it out without sending the row back.

use crate::Token;

/// Token `t` is allowed if bit `t % 32` of word `t / 32` is set. It has as many words as the vocabulary needs.
pub type Mask = Vec<u32>;

pub fn is_allowed(mask: &[u32], token: Token) -> bool {
    mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

/// The model's own log-probabilities, before penalties, constraints and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    pub logprob: f32,
    /// Likeliest first.
    pub top: Vec<(Token, f32)>,
}

#[derive(Clone, Debug, Default)]
pub struct Pick {
    /// The token, if it is known already, as in a prompt that is scored.
    pub given: Option<Token>,
    /// Asks for the token's score, with this many of the likeliest tokens.
    pub top: Option<usize>,
    pub draw: Draw,
}

/// How a token is drawn.
#[derive(Clone, Debug)]
pub struct Draw {
    /// Zero is greedy.
    pub temperature: f32,
    pub top_p: f32,
    /// Zero keeps every token.
    pub top_k: usize,
    pub min_p: f32,
    pub repetition_penalty: f32,
    /// At most one for each token.
    pub adjustments: Vec<Adjustment>,
    /// `None` allows every token.
    pub allowed: Option<Mask>,
    /// The random number, in parts of 2³².
    pub uniform: u32,
}

impl Draw {
    /// How far below the likeliest a token may be, in nats. Below -25, all together weigh under one in 100,000.
    pub fn floor(&self) -> f32 {
        self.min_p.ln().max(-25.0)
    }
}

impl Default for Draw {
    /// Greedy.
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            adjustments: Vec::new(),
            allowed: None,
            uniform: 0,
        }
    }
}

/// Changes one token's logit: first by the repetition penalty, if it is repeated, and then by `shift`.
#[derive(Clone, Copy, Debug)]
pub struct Adjustment {
    pub token: Token,
    pub is_repeated: bool,
    pub shift: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Picked {
    pub token: Token,
    pub score: Option<Score>,
}

/// Hears of a step's rows of logits, each named by its run's index and its position.
///
/// A run's rows come in order, but a back end may ask for every pick of a step before it gives any result.
pub trait Chooser {
    /// `None` for a row that is of no use.
    fn pick(&mut self, run: usize, position: usize) -> Option<Pick>;

    /// Follows each pick. `None` means that no token was allowed.
    fn take(&mut self, run: usize, position: usize, picked: Option<Picked>);
}
