//! One item of a response's output, and the events that open it, add to it and close it.

use serde::Serialize;
use serde_json::value::RawValue;

use super::events::{Events, Payload, Place};
use super::tools::{Callee, custom_input};
use crate::random_id;

const RESPONSE_PREFIX: &str = "resp_";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    /// Only a response can be.
    Failed,
}

#[derive(Serialize)]
pub struct Item {
    id: String,
    #[serde(flatten)]
    pub body: Body,
    status: Status,
    #[serde(skip)]
    index: usize,
}

/// A `content` has one part once its item is open.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Body {
    Message {
        role: &'static str,
        content: Vec<Part>,
    },
    Reasoning {
        summary: [(); 0],
        content: Vec<Part>,
    },
    FunctionCall {
        #[serde(flatten)]
        call: Call,
        arguments: String,
    },
    CustomToolCall {
        #[serde(flatten)]
        call: Call,
        /// The call's arguments, until they are complete.
        input: String,
    },
}

#[derive(Serialize)]
pub struct Call {
    call_id: String,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Part {
    OutputText { text: String, annotations: [(); 0], logprobs: Vec<Box<RawValue>> },
    ReasoningText { text: String },
}

/// The response that an item's id names, and the item's index in its output.
pub fn origin_of_item(item_id: &str) -> Option<(String, usize)> {
    let (_, rest) = item_id.split_once('_')?;
    let (response, index) = rest.rsplit_once('_')?;
    Some((format!("{RESPONSE_PREFIX}{response}"), index.parse().ok()?))
}

impl Body {
    pub fn message() -> Self {
        Self::Message { role: "assistant", content: Vec::new() }
    }

    pub fn reasoning() -> Self {
        Self::Reasoning { summary: [], content: Vec::new() }
    }

    pub fn call(Callee { name, namespace, is_custom }: Callee) -> Self {
        let call = Call { call_id: random_id("call_"), name, namespace };
        if is_custom {
            Self::CustomToolCall { call, input: String::new() }
        } else {
            Self::FunctionCall { call, arguments: String::new() }
        }
    }

    fn id_prefix(&self) -> &'static str {
        match self {
            Self::Message { .. } => "msg",
            Self::Reasoning { .. } => "rs",
            Self::FunctionCall { .. } => "fc",
            Self::CustomToolCall { .. } => "ctc",
        }
    }
}

impl Item {
    pub fn open(body: Body, response_id: &str, index: usize, events: &mut Events) -> Self {
        let response = response_id.strip_prefix(RESPONSE_PREFIX).unwrap_or(response_id);
        let id = format!("{}_{response}_{index}", body.id_prefix());
        let mut item = Self { id, body, status: Status::InProgress, index };
        events.push("output_item.added", at(index), Payload::Item(&item));
        let (content, part) = match &mut item.body {
            Body::Message { content, .. } => {
                (content, Part::OutputText { text: String::new(), annotations: [], logprobs: Vec::new() })
            }
            Body::Reasoning { content, .. } => (content, Part::ReasoningText { text: String::new() }),
            Body::FunctionCall { .. } | Body::CustomToolCall { .. } => return item,
        };
        events.push("content_part.added", in_part(index, &item.id), Payload::Part(&part));
        content.push(part);
        item
    }

    /// Only a message keeps `scores`.
    pub fn add(&mut self, more: &str, scores: Vec<Box<RawValue>>, events: &mut Events) {
        let delta = Payload::Delta(more);
        match &mut self.body {
            Body::Message { content, .. } | Body::Reasoning { content, .. } => match &mut content[0] {
                Part::OutputText { text, logprobs, .. } => {
                    events.push_scored("output_text.delta", in_part(self.index, &self.id), delta, Some(&scores));
                    *text += more;
                    logprobs.extend(scores);
                }
                Part::ReasoningText { text } => {
                    events.push("reasoning_text.delta", in_part(self.index, &self.id), delta);
                    *text += more;
                }
            },
            Body::FunctionCall { arguments, .. } => {
                events.push("function_call_arguments.delta", in_item(self.index, &self.id), delta);
                *arguments += more;
            }
            Body::CustomToolCall { input, .. } => *input += more,
        }
    }

    pub fn close(&mut self, status: Status, events: &mut Events) {
        let place = in_item(self.index, &self.id);
        match &mut self.body {
            Body::Message { content, .. } | Body::Reasoning { content, .. } => {
                let place = in_part(self.index, &self.id);
                match &content[0] {
                    Part::OutputText { text, logprobs, .. } => {
                        events.push_scored("output_text.done", place, Payload::Text(text), Some(logprobs));
                    }
                    Part::ReasoningText { text } => events.push("reasoning_text.done", place, Payload::Text(text)),
                }
                events.push("content_part.done", place, Payload::Part(&content[0]));
            }
            Body::FunctionCall { arguments, .. } => {
                events.push("function_call_arguments.done", place, Payload::Arguments(arguments));
            }
            // It is sent whole, since only the end of the arguments shows whether they hold an input.
            Body::CustomToolCall { input, .. } => {
                *input = custom_input(input);
                events.push("custom_tool_call_input.delta", place, Payload::Delta(input));
                events.push("custom_tool_call_input.done", place, Payload::Input(input));
            }
        }
        self.status = status;
        events.push("output_item.done", at(self.index), Payload::Item(self));
    }

    pub fn drop_scores(&mut self) {
        if let Body::Message { content, .. } = &mut self.body
            && let Part::OutputText { logprobs, .. } = &mut content[0]
        {
            logprobs.clear();
        }
    }
}

fn at(index: usize) -> Place<'static> {
    Place { output_index: Some(index), ..Place::default() }
}

fn in_item(index: usize, id: &str) -> Place<'_> {
    Place { item_id: Some(id), ..at(index) }
}

fn in_part(index: usize, id: &str) -> Place<'_> {
    Place { content_index: Some(0), ..in_item(index, id) }
}
