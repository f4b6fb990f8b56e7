//! Writes an answer as a Message, or as the events that build one.

use axum::Json;
use axum::response::{IntoResponse, Response, sse};
use kvlodge_text::{Event, parse_json};
use serde_json::{Map, Value, json};

use crate::format::event;
use crate::{Ending, Format, Output, Usage, random_id};

pub struct Writer {
    id: String,
    model: String,
    /// Only the last is open.
    blocks: Vec<Block>,
    ending: Option<Ending>,
}

enum Block {
    Text(String),
    Thinking(String),
    ToolUse { id: String, name: String, arguments: String },
}

impl Block {
    fn json(&self) -> Value {
        match self {
            Self::Text(text) => json!({"type": "text", "text": text}),
            Self::Thinking(text) => json!({"type": "thinking", "thinking": text, "signature": ""}),
            Self::ToolUse { id, name, arguments } => {
                // `input` must be an object, also for a call that was cut short.
                let input: Map<_, _> = parse_json(arguments).unwrap_or_default();
                json!({"type": "tool_use", "id": id, "name": name, "input": input})
            }
        }
    }
}

impl Writer {
    pub fn new(model: &str) -> Self {
        Self { id: random_id("msg_"), model: model.to_owned(), blocks: Vec::new(), ending: None }
    }

    /// Adds to the message, and gives the events that add the same.
    fn write(&mut self, output: Output) -> Vec<Value> {
        let mut events = Vec::new();
        for event in output.events {
            let opened = match (&event, self.blocks.last()) {
                (Event::Content(_), Some(Block::Text(_))) | (Event::Reasoning(_), Some(Block::Thinking(_))) => None,
                (Event::Arguments { .. }, _) => None,
                (Event::Content(_), _) => Some(Block::Text(String::new())),
                (Event::Reasoning(_), _) => Some(Block::Thinking(String::new())),
                (Event::ToolCall { name, .. }, _) => {
                    Some(Block::ToolUse { id: random_id("toolu_"), name: name.clone(), arguments: String::new() })
                }
            };
            if let Some(block) = opened {
                events.extend(self.close_block());
                let index = self.blocks.len();
                events.push(json!({"type": "content_block_start", "index": index, "content_block": block.json()}));
                self.blocks.push(block);
            }
            match (event, self.blocks.last_mut()) {
                (Event::Content(more), Some(Block::Text(text))) => {
                    *text += &more;
                    events.push(self.delta(json!({"type": "text_delta", "text": more})));
                }
                (Event::Reasoning(more), Some(Block::Thinking(text))) => {
                    *text += &more;
                    events.push(self.delta(json!({"type": "thinking_delta", "thinking": more})));
                }
                (Event::Arguments { text, .. }, Some(Block::ToolUse { arguments, .. })) => *arguments += &text,
                _ => {}
            }
        }
        self.ending = output.ending;
        events
    }

    /// A call's input is sent whole, since only its end shows whether it is an object.
    fn close_block(&self) -> Vec<Value> {
        let Some(block) = self.blocks.last() else { return Vec::new() };
        let input = matches!(block, Block::ToolUse { .. }).then(|| {
            self.delta(json!({"type": "input_json_delta", "partial_json": block.json()["input"].to_string()}))
        });
        input.into_iter().chain([json!({"type": "content_block_stop", "index": self.blocks.len() - 1})]).collect()
    }

    fn delta(&self, delta: Value) -> Value {
        json!({"type": "content_block_delta", "index": self.blocks.len() - 1, "delta": delta})
    }

    /// `stop_reason` and `stop_sequence`.
    fn stop(&self) -> (Option<&str>, Option<&str>) {
        match &self.ending {
            None => (None, None),
            Some(Ending::Complete) => (Some("end_turn"), None),
            Some(Ending::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            Some(Ending::ToolCalls) => (Some("tool_use"), None),
            Some(Ending::Length) => (Some("max_tokens"), None),
        }
    }

    fn message(&self, usage: Usage) -> Value {
        let (stop_reason, stop_sequence) = self.stop();
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": self.blocks.iter().map(Block::json).collect::<Vec<_>>(),
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": usage_json(usage),
        })
    }
}

fn usage_json(usage: Usage) -> Value {
    usage.with_miss(json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "output_tokens": usage.generated_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
    }))
}

fn named(events: impl IntoIterator<Item = Value>) -> Vec<sse::Event> {
    events.into_iter().map(|data| event(data["type"].as_str(), &data)).collect()
}

impl Format for Writer {
    fn whole(&mut self, choices: Vec<Output>, usage: Usage) -> Response {
        for output in choices {
            self.write(output);
        }
        Json(self.message(usage)).into_response()
    }

    fn events(&mut self, output: Output, usage: Usage) -> Vec<sse::Event> {
        let mut events = Vec::new();
        if output.opening.is_some() {
            events.push(json!({"type": "message_start", "message": self.message(usage)}));
        }
        events.extend(self.write(output));
        named(events)
    }

    fn last_events(&mut self, usage: Usage) -> Vec<sse::Event> {
        let (stop_reason, stop_sequence) = self.stop();
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        let end = json!({"type": "message_delta", "delta": delta, "usage": usage_json(usage)});
        named(self.close_block().into_iter().chain([end, json!({"type": "message_stop"})]))
    }
}
