//! Writes an answer as a response, or as the events that build one.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response, sse};
use kvlodge_text::Event;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Identity;
use super::echo::{Echo, now, text_of};
use super::events::{Events, Payload, Place};
use super::item::{Body, Item, Status};
use super::tools::{Callee, Callees};
use crate::openai::chat::Chosen;
use crate::{ApiError, Dialect, Ending, Format, Options, Output, Scored, Spelling, Usage};

pub struct Writer {
    identity: Identity,
    echo: Echo,
    callees: Callees,
    spelling: Arc<dyn Spelling>,
    events: Events,
    /// Only the last is open.
    items: Vec<Item>,
    outcome: Outcome,
    is_cut_short: bool,
    /// Such a response is complete with no output.
    prewarms: bool,
    /// A token leaves no text until it is known to be no part of a tag or of a character.
    held_scores: Vec<Scored>,
    /// How many tokens had come by the latest text of any kind.
    placed_tokens: usize,
    reasoning_tokens: usize,
}

#[derive(Serialize)]
pub struct Object<'a> {
    #[serde(flatten)]
    echo: &'a Echo,
    #[serde(flatten)]
    outcome: &'a Outcome,
    output: &'a [Item],
}

#[derive(Serialize)]
struct Outcome {
    status: Status,
    completed_at: Option<u64>,
    error: Option<Value>,
    incomplete_details: Option<Value>,
    usage: Option<Value>,
}

impl Writer {
    pub fn new(
        identity: Identity,
        echo: Echo,
        callees: Callees,
        spelling: Arc<dyn Spelling>,
        options: &Options,
    ) -> Self {
        let status = Status::InProgress;
        Self {
            identity,
            echo,
            callees,
            spelling,
            events: Events::new(options.stream),
            items: Vec::new(),
            outcome: Outcome { status, completed_at: None, error: None, incomplete_details: None, usage: None },
            is_cut_short: false,
            prewarms: options.steering.prewarms,
            held_scores: Vec::new(),
            placed_tokens: 0,
            reasoning_tokens: 0,
        }
    }

    fn object(&self) -> Object<'_> {
        Object { echo: &self.echo, outcome: &self.outcome, output: &self.items }
    }

    fn announce(&mut self, kind: &str) {
        let object = Object { echo: &self.echo, outcome: &self.outcome, output: &self.items };
        self.events.push(kind, Place::default(), Payload::Response(&object));
    }

    fn begin(&mut self) {
        if !self.events.have_begun() {
            self.announce("created");
            self.announce("in_progress");
        }
    }

    fn write(&mut self, output: Output, usage: Usage) {
        self.begin();
        self.is_cut_short = matches!(output.ending, Some(Ending::Length)) && !self.prewarms;
        self.held_scores.extend(output.scores);
        let Some(first) = output.events.first() else { return };
        if matches!(first, Event::Reasoning(_)) {
            self.reasoning_tokens += usage.generated_tokens - self.placed_tokens;
        }
        self.placed_tokens = usage.generated_tokens;
        for event in output.events {
            self.write_event(event);
        }
        self.held_scores.clear();
    }

    fn write_event(&mut self, event: Event) {
        let open = self.items.last().map(|item| &item.body);
        match event {
            Event::Content(text) => {
                if !matches!(open, Some(Body::Message { .. })) {
                    self.open(Body::message());
                    self.drop_scores_before(&text);
                }
                let scores = self.take_scores();
                self.add(&text, scores);
            }
            Event::Reasoning(text) => {
                if !matches!(open, Some(Body::Reasoning { .. })) {
                    self.open(Body::reasoning());
                }
                self.add(&text, Vec::new());
            }
            Event::ToolCall { name, .. } => {
                // A model may call a tool that does not exist.
                let callee = self.callees.get(&name).cloned().unwrap_or(Callee { name, ..Callee::default() });
                self.open(Body::call(callee));
            }
            Event::Arguments { text, .. } => self.add(&text, Vec::new()),
        }
    }

    /// Those are of the tags and spaces that lead up to a message.
    fn drop_scores_before(&mut self, text: &str) {
        let mut start = self.held_scores.len();
        let mut bytes = 0;
        while start > 0 && bytes < text.len() {
            start -= 1;
            bytes += self.spelling.bytes(self.held_scores[start].token).len();
        }
        self.held_scores.drain(..start);
    }

    fn take_scores(&mut self) -> Vec<Box<RawValue>> {
        self.held_scores.drain(..).map(|scored| text_of(&Chosen::new(&scored, &*self.spelling))).collect()
    }

    fn open(&mut self, body: Body) {
        self.close(Status::Completed);
        self.items.push(Item::open(body, &self.identity.id, self.items.len(), &mut self.events));
    }

    fn add(&mut self, text: &str, scores: Vec<Box<RawValue>>) {
        if let Some(item) = self.items.last_mut() {
            item.add(text, scores, &mut self.events);
        }
    }

    fn close(&mut self, status: Status) {
        if let Some(item) = self.items.last_mut() {
            item.close(status, &mut self.events);
        }
    }

    fn finish(&mut self, usage: Usage) {
        self.begin();
        if self.is_cut_short {
            self.outcome.status = Status::Incomplete;
            self.outcome.incomplete_details = Some(json!({"reason": "max_output_tokens"}));
        } else {
            // An empty answer is a turn too.
            if self.items.is_empty() && !self.prewarms {
                self.open(Body::message());
            }
            self.outcome.status = Status::Completed;
            self.outcome.completed_at = Some(now());
        }
        self.close(self.outcome.status);
        self.outcome.usage = Some(json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": usage.with_miss(json!({"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0})),
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }));
    }

    /// Comes last, since it drops the scores.
    fn keep(&mut self) {
        let Some(keep) = self.identity.keep.take() else { return };
        self.items.iter_mut().for_each(Item::drop_scores);
        keep(&json!(self.object()));
    }
}

/// A failed response has codes of its own. Codex also knows the one of an overflow.
fn failure_code(error: &ApiError) -> &'static str {
    match error.status {
        _ if error.code == "context_length_exceeded" => error.code,
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_exceeded",
        status if status.is_client_error() => "invalid_prompt",
        _ => "server_error",
    }
}

impl Format for Writer {
    /// The sum would no longer say which tokens were reasoning, and which were text.
    fn collect(&mut self, _: &mut Output, output: Output, usage: Usage) {
        self.write(output, usage);
    }

    fn whole(&mut self, _: Vec<Output>, usage: Usage) -> Response {
        self.finish(usage);
        let response = Json(self.object()).into_response();
        self.keep();
        response
    }

    fn events(&mut self, output: Output, usage: Usage) -> Vec<sse::Event> {
        self.write(output, usage);
        self.events.take()
    }

    fn last_events(&mut self, usage: Usage) -> Vec<sse::Event> {
        self.finish(usage);
        self.announce(if self.is_cut_short { "incomplete" } else { "completed" });
        self.keep();
        self.events.take()
    }

    /// The open item is not closed, since clients run a call as soon as it is.
    fn failure(&mut self, error: &ApiError, _: Dialect) -> Vec<sse::Event> {
        self.begin();
        self.events.push_error(error);
        self.outcome.status = Status::Failed;
        self.outcome.error = Some(json!({"code": failure_code(error), "message": error.message()}));
        self.announce("failed");
        self.events.take()
    }
}
