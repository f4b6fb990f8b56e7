//! What the APIs' writers of answers share.

use axum::response::Response;
use axum::response::sse::Event;
use kvlodge_backend::Token;
use kvlodge_text::Decoded;
use serde::Serialize;

use crate::{ApiError, Dialect, Output, Usage};

/// How one API writes a generated answer.
pub trait Format: Send {
    fn whole(&mut self, choices: Vec<Output>, usage: Usage) -> Response;

    fn events(&mut self, output: Output, usage: Usage) -> Vec<Event>;

    fn last_events(&mut self, usage: Usage) -> Vec<Event>;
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

/// Ends a stream that has failed.
pub fn error_event(error: &ApiError, dialect: Dialect) -> Event {
    let name = (dialect == Dialect::Anthropic).then_some("error");
    event(name, &error.body(dialect))
}

pub fn random_id(prefix: &str) -> String {
    format!("{prefix}{}", hex::encode(rand::random::<[u8; 12]>()))
}
