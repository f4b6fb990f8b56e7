//! What was generated, whichever API will write it.

use std::sync::Arc;

use kvlodge_backend::{Score, Token};
use kvlodge_cache::MissReason;
use kvlodge_text::{Event, Section};
use serde_json::{Value, json};

/// Some or all of one choice. An unstreamed answer is the sum of the outputs that a stream sends one by one.
#[derive(Default)]
pub struct Output {
    /// Counts on through a list of prompts.
    pub index: usize,
    /// Set on a choice's first output, with the prompt's scores if they were asked for.
    pub opening: Option<Arc<[Score]>>,
    pub events: Vec<Event>,
    pub scores: Vec<Scored>,
    pub ending: Option<Ending>,
}

pub struct Scored {
    pub token: Token,
    pub score: Score,
    /// Where the token starts in the generated text, in characters.
    pub offset: usize,
}

pub enum Ending {
    Complete,
    StopString(String),
    ToolCalls,
    Length,
}

impl Output {
    pub fn append(&mut self, next: Self) {
        for event in next.events {
            match (self.events.last_mut(), event) {
                (Some(Event::Content(text)), Event::Content(more))
                | (Some(Event::Reasoning(text)), Event::Reasoning(more))
                | (Some(Event::Arguments { text, .. }), Event::Arguments { text: more, .. }) => *text += &more,
                (_, event) => self.events.push(event),
            }
        }
        self.scores.extend(next.scores);
        self.index = next.index;
        if self.opening.is_none() {
            self.opening = next.opening;
        }
        self.ending = next.ending;
    }
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub miss_reason: MissReason,
    pub miss_at: Option<MissAt>,
}

impl Default for Usage {
    fn default() -> Self {
        Self { prompt_tokens: 0, cached_tokens: 0, generated_tokens: 0, miss_reason: MissReason::None, miss_at: None }
    }
}

/// Where a prompt departs from an earlier one that is still held.
#[derive(Clone, Copy)]
pub struct MissAt {
    pub token: usize,
    pub part: Section,
}

impl Usage {
    /// Adds why and where the prompt missed to an object that counts the cached tokens.
    pub fn with_miss(&self, mut counts: Value) -> Value {
        counts["cache_miss_reason"] = self.miss_reason.as_str().into();
        if let Some(MissAt { token, part }) = self.miss_at {
            counts["cache_miss_at"] = json!({"token": token, "part": part.to_string()});
        }
        counts
    }
}
