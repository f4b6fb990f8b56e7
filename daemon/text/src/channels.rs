//! Reads a turn that is a row of messages, each with a header that names its channel: OpenAI's Harmony format.

use crate::Event;
use crate::calls::{CallRules, CallScanner, Finder, Symbol};
use crate::events::Events;

const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";
/// Ends a message, and begins the header of the next.
pub const NEXT_MESSAGE: &str = "<|end|><|start|>assistant";
pub const MARKERS: [&str; 5] = [START, CHANNEL, MESSAGE, END, "<|constrain|>"];
pub const REASONING_CHANNEL: &str = "analysis";
pub const ANSWER_CHANNEL: &str = "final";
/// The prompt ends inside the first header, after the role.
const HEADER_STARTS: [&str; 4] = [START, CHANNEL, END, "to="];
const MAX_HEADER_BYTES: usize = 1024;

pub enum Channels {
    Header(String),
    Text { event: fn(String) -> Event, end: Finder },
    Call(CallScanner),
}

impl Channels {
    /// A message that the client began is one for the user.
    pub fn new(continues: bool) -> Self {
        if continues { Self::content() } else { Self::Header(String::new()) }
    }

    fn content() -> Self {
        Self::Text { event: Event::Content, end: Finder::default() }
    }

    /// Says whether a call has ended.
    pub fn take(&mut self, symbol: Symbol, calls: Option<&CallRules>, events: &mut Events) -> bool {
        match self {
            Self::Header(header) => {
                header.push(symbol.character);
                if let Some(whole) = header.strip_suffix(MESSAGE) {
                    *self = Self::after_header(whole, symbol, calls);
                } else if !may_be_header(header) {
                    events.push(Event::Content(std::mem::take(header)));
                    *self = Self::content();
                }
            }
            Self::Text { event, end } => {
                let found = end.take(symbol, &[&[END]]);
                events.push(event(found.text));
                if found.delimiter.is_some() {
                    *self = Self::Header(String::new());
                }
            }
            Self::Call(scanner) => {
                let Some(calls) = calls else { return false };
                let scanned = scanner.take(symbol, calls);
                events.push_call(scanned.name, scanned.arguments);
                if let Some(text) = scanned.not_a_call {
                    events.push(Event::Content(text));
                    *self = Self::content();
                } else if scanned.ended {
                    *self = Self::Header(String::new());
                    return true;
                }
            }
        }
        false
    }

    /// The recipient may stand before the channel or after it.
    fn after_header(header: &str, last: Symbol, calls: Option<&CallRules>) -> Self {
        let name = calls.and_then(|calls| {
            let (_, rest) = header.split_once(calls.syntax.opener.trim_start())?;
            rest.split(|character| calls.syntax.ends_name(character)).next().filter(|name| !name.is_empty())
        });
        if let Some(name) = name {
            return Self::Call(CallScanner::of_arguments(name));
        }
        let is_reasoning = header.rsplit_once(CHANNEL).is_some_and(|(_, rest)| rest.starts_with(REASONING_CHANNEL));
        Self::Text { event: if is_reasoning { Event::Reasoning } else { Event::Content }, end: Finder::after(last) }
    }

    /// Nothing of a header is shown, whole or not.
    pub fn finish(self, events: &mut Events) {
        if let Self::Text { event, mut end } = self {
            events.push(event(end.finish()));
        }
    }
}

fn may_be_header(text: &str) -> bool {
    let trimmed = text.trim_start();
    let fits = |start: &&str| start.starts_with(trimmed) || trimmed.starts_with(start);
    text.len() <= MAX_HEADER_BYTES && HEADER_STARTS.iter().any(fits)
}
