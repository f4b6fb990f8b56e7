//! Ends an answer at the first stop string in what the client is shown.

use std::mem::discriminant;

use crate::events::{Event, Events};
use crate::stops::{StopFinder, Stops};

/// A stop string lies within one run of content or reasoning, one name, or one call's arguments.
pub struct Shown {
    stops: StopFinder,
    /// The kind of the text that `stops` holds back.
    kind: Event,
    events: Events,
}

impl Shown {
    pub fn new(stops: &Stops) -> Self {
        Self { stops: StopFinder::new(stops), kind: Event::Content(String::new()), events: Events::default() }
    }

    pub fn pass_stops(&mut self, is_passing: bool) {
        self.stops.is_passing = is_passing;
    }

    pub fn push(&mut self, event: Event) {
        if self.stop_string().is_some() {
            return;
        }
        if discriminant(&event) != discriminant(&self.kind) {
            self.finish();
        }
        match &event {
            Event::ToolCall { name, .. } => {
                self.stops.push(name);
                self.stops.finish();
                if self.stop_string().is_none() {
                    self.events.push_call(Some(name.clone()), String::new());
                }
            }
            Event::Content(text) | Event::Reasoning(text) | Event::Arguments { text, .. } => {
                let free = self.stops.push(text);
                self.kind = event;
                self.give(free);
            }
        }
    }

    /// Gives what was held back.
    pub fn finish(&mut self) {
        let held = self.stops.finish();
        self.give(held);
    }

    fn give(&mut self, text: String) {
        match self.kind {
            Event::Content(_) => self.events.push(Event::Content(text)),
            Event::Reasoning(_) => self.events.push(Event::Reasoning(text)),
            Event::ToolCall { .. } | Event::Arguments { .. } => self.events.push_call(None, text),
        }
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        self.events.take()
    }

    pub fn stop_string(&self) -> Option<&str> {
        self.stops.found()
    }

    pub fn tool_calls(&self) -> usize {
        self.events.calls()
    }
}
