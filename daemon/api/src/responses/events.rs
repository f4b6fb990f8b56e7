//! The numbered events of a stream.

use axum::response::sse;
use serde::Serialize;
use serde_json::value::RawValue;

use super::item::{Item, Part};
use super::writer::Object;
use crate::format::event;
use crate::{ApiError, Dialect};

/// Those that are not yet sent. An unstreamed response writes none.
pub struct Events {
    is_stream: bool,
    count: usize,
    pending: Vec<sse::Event>,
}

/// Which item, or which part of one, an event is about.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Place<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub item_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_index: Option<usize>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Payload<'a> {
    Response(&'a Object<'a>),
    Item(&'a Item),
    Part(&'a Part),
    Delta(&'a str),
    Text(&'a str),
    Arguments(&'a str),
    Input(&'a str),
}

#[derive(Serialize)]
struct Data<'a> {
    r#type: &'a str,
    sequence_number: usize,
    #[serde(flatten)]
    place: Place<'a>,
    #[serde(flatten)]
    payload: Payload<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<&'a [Box<RawValue>]>,
}

impl Events {
    pub fn new(is_stream: bool) -> Self {
        Self { is_stream, count: 0, pending: Vec::new() }
    }

    pub fn have_begun(&self) -> bool {
        self.count > 0
    }

    /// `kind` is the event's type after `response.`.
    pub fn push(&mut self, kind: &str, place: Place, payload: Payload) {
        self.push_scored(kind, place, payload, None);
    }

    pub fn push_scored(&mut self, kind: &str, place: Place, payload: Payload, logprobs: Option<&[Box<RawValue>]>) {
        if self.is_stream {
            let name = format!("response.{kind}");
            let data = Data { r#type: &name, sequence_number: self.count, place, payload, logprobs };
            self.pending.push(event(Some(&name), &data));
        }
        self.count += 1;
    }

    pub fn push_error(&mut self, error: &ApiError) {
        let (name, data) = error.event(Dialect::Responses, self.count);
        self.pending.push(event(name, &data));
        self.count += 1;
    }

    pub fn take(&mut self) -> Vec<sse::Event> {
        std::mem::take(&mut self.pending)
    }
}
