//! What the APIs' writers of answers share.

use axum::response::Response;
use axum::response::sse::Event;
use kvlodge_backend::Token;
use kvlodge_text::Decoded;
use serde::Serialize;

use crate::{ApiError, Dialect, Output, Usage};

/// How one API writes a generated answer.
pub trait Format: Send {
    /// Takes the next output of an unstreamed choice.
    fn collect(&mut self, choice: &mut Output, output: Output, _: Usage) {
        choice.append(output);
    }

    fn whole(&mut self, choices: Vec<Output>, usage: Usage) -> Response;

    fn events(&mut self, output: Output, usage: Usage) -> Vec<Event>;

    fn last_events(&mut self, usage: Usage) -> Vec<Event>;

    /// Ends a stream that has failed.
    fn failure(&mut self, error: &ApiError, dialect: Dialect) -> Vec<Event> {
        let (name, data) = error.event(dialect, 0);
        vec![event(name, &data)]
    }
}

/// Turns tokens back into text, which belongs to no tenant.
pub trait Spelling: Send + Sync {
    fn bytes(&self, token: Token) -> &[u8];

    fn decode(&self, tokens: &[Token]) -> Decoded;
}

pub fn event(name: Option<&str>, data: &impl Serialize) -> Event {
    let mut event = Event::default();
    if let Some(name) = name {
        event = event.event(name);
    }
    event.data(serde_json::to_string(data).expect("an answer has only strings as keys"))
}

pub fn random_id(prefix: &str) -> String {
    format!("{prefix}{}", hex::encode(rand::random::<[u8; 12]>()))
}
