//! Divides generated text into reasoning, content and tool calls. The result does not depend on how the text is cut.
//!
//! The white space that templates put around reasoning and calls is dropped, so that an answer that is sent back
//! renders to the tokens that were generated.

use std::sync::Arc;

use crate::Event;
use crate::calls::{CallScanner, Scanned};
use crate::style::{CallFormat, PYTHON_TAG, TAG_CLOSE};
use crate::vocabulary::Vocabulary;

#[derive(Default)]
pub struct Rules {
    /// A space at the very start is no part of the answer.
    pub drop_space: bool,
    pub thinking: Option<Thinking>,
    pub calls: Option<CallRules>,
}

#[derive(Clone, Copy)]
pub struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
    /// The prompt ends inside the reasoning.
    pub begun: bool,
}

pub struct CallRules {
    pub format: CallFormat,
    pub names: Vec<String>,
    pub single: bool,
    pub only_at_start: bool,
}

impl Thinking {
    /// Gives `None` where the prompt has already moved past the reasoning.
    pub fn after(prompt: &str, continues: bool, vocabulary: &Vocabulary) -> Option<Self> {
        let (open, close) =
            if vocabulary.added("[THINK]").is_some() { ("[THINK]", "[/THINK]") } else { ("<think>", "</think>") };
        let prompt = prompt.trim_end();
        let begun = prompt.ends_with(open);
        (begun || !(continues || prompt.ends_with(close))).then_some(Self { open, close, begun })
    }
}

impl Rules {
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        let calls = self.calls.iter().flat_map(|calls| calls.format.markers()).copied();
        calls.chain(self.thinking.into_iter().flat_map(|thinking| [thinking.open, thinking.close]))
    }
}

enum State {
    /// Nothing has come.
    Start,
    /// Only white space has come, so reasoning may begin.
    BeforeReasoning,
    Reasoning {
        close: &'static str,
    },
    /// Nothing of the answer has come but white space, so even a call with no opener may begin.
    BeforeContent,
    Content,
    Call(CallScanner),
    AfterCall,
    Done,
}

pub struct Parser {
    rules: Arc<Rules>,
    state: State,
    /// Text whose meaning depends on what follows.
    held: String,
    /// White space before `held`. It is dropped if a marker follows.
    space: String,
    /// Newlines are dropped until something else comes.
    after_marker: bool,
    calls: usize,
    events: Vec<Event>,
}

impl Parser {
    pub fn new(rules: Arc<Rules>) -> Self {
        let (held, space, events) = Default::default();
        Self { rules, state: State::Start, held, space, after_marker: false, calls: 0, events }
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    pub fn tool_calls(&self) -> usize {
        self.calls
    }

    pub fn push(&mut self, text: &str) -> Vec<Event> {
        text.chars().for_each(|character| self.take(character));
        std::mem::take(&mut self.events)
    }

    /// Takes the last text. An answer that `is_cut` in a call, before its arguments, shows nothing of that call.
    pub fn finish(&mut self, text: &str, is_cut: bool) -> Vec<Event> {
        text.chars().for_each(|character| self.take(character));
        if is_cut && self.may_hold_call() {
            self.state = State::Done;
        }
        self.flush();
        std::mem::take(&mut self.events)
    }

    fn may_hold_call(&self) -> bool {
        let Some(calls) = &self.rules.calls else { return false };
        match &self.state {
            State::Call(scanner) => scanner.may_be_call(calls),
            State::Reasoning { .. } => false,
            _ => !self.held.is_empty() && calls.format.opener().starts_with(&self.held),
        }
    }

    fn take(&mut self, character: char) {
        self.after_marker &= character == '\n';
        if self.after_marker {
            return;
        }
        let rules = self.rules.clone();
        match &mut self.state {
            State::Start => {
                self.state = match rules.thinking {
                    Some(Thinking { close, begun: true, .. }) => State::Reasoning { close },
                    Some(_) => State::BeforeReasoning,
                    None => State::BeforeContent,
                };
                self.after_marker = matches!(self.state, State::Reasoning { .. });
                if !(rules.drop_space && character == ' ') {
                    self.take(character);
                }
            }
            State::BeforeReasoning => {
                let Some(Thinking { open, close, .. }) = rules.thinking else { return };
                match self.seek(character, &[open]) {
                    Seek::Waiting => {}
                    Seek::Found(_) => self.pass_marker(State::Reasoning { close }),
                    Seek::Missed => self.reread(State::BeforeContent),
                }
            }
            &mut State::Reasoning { close } => match self.seek(character, &[close]) {
                Seek::Waiting => {}
                Seek::Found(_) => self.pass_marker(State::BeforeContent),
                Seek::Missed => self.release(Event::Reasoning),
            },
            State::BeforeContent | State::Content | State::AfterCall => match &rules.calls {
                Some(calls) => self.take_outside_call(character, calls),
                None => self.emit(Event::Content(character.into())),
            },
            State::Call(scanner) => {
                let Some(calls) = &rules.calls else { return };
                let scanned = scanner.take(character, calls);
                self.take_scanned(scanned, calls);
            }
            State::Done => {}
        }
    }

    fn take_outside_call(&mut self, character: char, calls: &CallRules) {
        let opener = calls.format.opener();
        let markers: &[&str] = match (&self.state, calls.format) {
            (State::Content, _) if calls.only_at_start => return self.emit(Event::Content(character.into())),
            (State::BeforeContent, CallFormat::Bare) => &[opener, "{"],
            (State::AfterCall, CallFormat::Bare) => &[opener, "{", ";"],
            (State::AfterCall, CallFormat::Listed) => &[opener, "{", ",", "]"],
            (State::AfterCall, CallFormat::Tagged) => &[opener, TAG_CLOSE],
            _ => &[opener],
        };
        match self.seek(character, markers) {
            Seek::Waiting => {}
            Seek::Found(TAG_CLOSE | "]") if calls.single => self.state = State::Done,
            Seek::Found(TAG_CLOSE | ";" | "," | "]") => self.pass_marker(State::AfterCall),
            Seek::Found(_) if calls.single && self.calls > 0 => self.state = State::Done,
            Seek::Found(marker) => {
                self.held.clear();
                let lead = std::mem::take(&mut self.space) + marker.trim_end_matches('{');
                self.state = State::Call(CallScanner::new(lead));
                if marker == "{" {
                    self.take('{');
                }
            }
            Seek::Missed => {
                self.state = State::Content;
                self.release(Event::Content);
            }
        }
    }

    fn take_scanned(&mut self, scanned: Scanned, calls: &CallRules) {
        if let Some(name) = scanned.name {
            self.emit(Event::ToolCall { index: self.calls, name });
            self.calls += 1;
        }
        self.emit(Event::Arguments { index: self.calls.saturating_sub(1), text: scanned.arguments });
        if let Some(text) = scanned.not_a_call {
            self.emit(Event::Content(text.replace(PYTHON_TAG, "")));
            self.state = State::Content;
        } else if scanned.ended {
            let has_closer = matches!(calls.format, CallFormat::Tagged | CallFormat::Listed);
            self.state = if calls.single && !has_closer { State::Done } else { State::AfterCall };
        }
    }

    /// Looks for white space and then one of the markers.
    fn seek(&mut self, character: char, markers: &[&'static str]) -> Seek {
        if self.held.is_empty() && character.is_whitespace() {
            self.space.push(character);
            return Seek::Waiting;
        }
        self.held.push(character);
        match markers.iter().find(|marker| marker.starts_with(&self.held)) {
            Some(marker) if marker.len() == self.held.len() => Seek::Found(marker),
            Some(_) => Seek::Waiting,
            None => Seek::Missed,
        }
    }

    fn pass_marker(&mut self, next: State) {
        self.space.clear();
        self.held.clear();
        self.after_marker = true;
        self.state = next;
    }

    /// Gives out the held text's first character, and looks for a marker again from its second.
    fn release(&mut self, event: fn(String) -> Event) {
        let held = std::mem::take(&mut self.held);
        let mut characters = held.chars();
        let mut text = std::mem::take(&mut self.space);
        text.extend(characters.next());
        self.emit(event(text));
        characters.for_each(|character| self.take(character));
    }

    fn reread(&mut self, next: State) {
        self.state = next;
        let text = std::mem::take(&mut self.space) + &std::mem::take(&mut self.held);
        text.chars().for_each(|character| self.take(character));
    }

    fn flush(&mut self) {
        let text = std::mem::take(&mut self.space) + &std::mem::take(&mut self.held);
        match std::mem::replace(&mut self.state, State::Done) {
            State::Reasoning { .. } => self.emit(Event::Reasoning(text)),
            State::Call(scanner) => self.emit(Event::Content(scanner.unread().replace(PYTHON_TAG, ""))),
            State::AfterCall | State::Done => {}
            _ => self.emit(Event::Content(text)),
        }
    }

    fn emit(&mut self, event: Event) {
        match (self.events.last_mut(), event) {
            (_, Event::Content(text) | Event::Reasoning(text) | Event::Arguments { text, .. }) if text.is_empty() => {}
            (Some(Event::Content(last)), Event::Content(text))
            | (Some(Event::Reasoning(last)), Event::Reasoning(text))
            | (Some(Event::Arguments { text: last, .. }), Event::Arguments { text, .. }) => last.push_str(&text),
            (_, event) => self.events.push(event),
        }
    }
}

enum Seek {
    Waiting,
    Found(&'static str),
    Missed,
}
