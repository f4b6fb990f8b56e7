//! What an answer consists of, in the order in which it was written.

/// No text is empty, and an unstreamed answer is the sum of its events.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Content(String),
    Reasoning(String),
    ToolCall {
        index: usize,
        name: String,
    },
    /// More of the JSON text of the latest call's arguments.
    Arguments {
        index: usize,
        text: String,
    },
}

/// Numbers the calls, and joins text to the event before it if that is of its kind.
#[derive(Default)]
pub struct Events {
    pending: Vec<Event>,
    calls: usize,
}

impl Events {
    pub fn push(&mut self, event: Event) {
        match (self.pending.last_mut(), event) {
            (_, Event::Content(text) | Event::Reasoning(text) | Event::Arguments { text, .. }) if text.is_empty() => {}
            (Some(Event::Content(last)), Event::Content(text))
            | (Some(Event::Reasoning(last)), Event::Reasoning(text))
            | (Some(Event::Arguments { text: last, .. }), Event::Arguments { text, .. }) => last.push_str(&text),
            (_, event) => self.pending.push(event),
        }
    }

    /// A name begins a new call.
    pub fn push_call(&mut self, name: Option<String>, arguments: String) {
        if let Some(name) = name {
            self.push(Event::ToolCall { index: self.calls, name });
            self.calls += 1;
        }
        self.push(Event::Arguments { index: self.calls.saturating_sub(1), text: arguments });
    }

    pub fn calls(&self) -> usize {
        self.calls
    }

    pub fn take(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.pending)
    }
}
