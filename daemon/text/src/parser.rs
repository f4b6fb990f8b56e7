//! Divides generated text into reasoning, content and tool calls. The result does not depend on how the text is cut.
//!
//! The white space that a template puts around reasoning and calls is dropped, so that an answer that is sent back
//! renders to the tokens that were generated.

use std::sync::Arc;

use crate::calls::{CallRules, CallScanner, Scanned, Symbol};
use crate::channels::{self, Channels};
use crate::events::{Event, Events};
use crate::reasoning::{Spacing, Stage, Tags, Thinking};
use crate::syntax::{Call, Layout};

#[derive(Default)]
pub struct Rules {
    /// A space at the very start is no part of the answer.
    pub drop_space: bool,
    pub thinking: Option<Thinking>,
    /// The turn has channels, and starts at this stage.
    pub channels: Option<Stage>,
    pub spacing: Spacing,
    pub calls: Option<CallRules>,
}

impl Rules {
    /// The delimiters that are in brackets, such as `</think>` and `[TOOL_CALLS]`.
    pub fn tags(&self) -> impl Iterator<Item = &'static str> {
        let words = self.texts().into_iter().flat_map(|text| text.split_inclusive('>')).map(str::trim);
        words.filter(|word| word.starts_with(['<', '[']))
    }

    /// The texts whose control tokens the parser must see.
    pub fn texts(&self) -> Vec<&'static str> {
        let mut texts = self.calls.as_ref().map(|calls| calls.syntax.texts()).unwrap_or_default();
        texts.extend(self.thinking.iter().flat_map(|thinking| [thinking.tags.open, thinking.tags.close]));
        texts.extend(self.channels.iter().flat_map(|_| channels::MARKERS));
        texts
    }
}

enum State {
    /// Nothing has come.
    Start,
    /// Only white space has come, so reasoning may begin.
    BeforeReasoning,
    /// The opening tag has come, and its label may follow.
    BeforeLabel,
    Reasoning,
    /// Nothing of the answer has come but white space, so even a call with no opener may begin.
    BeforeContent,
    Content,
    Call(CallScanner),
    AfterCall,
    Channels(Channels),
    Done,
}

/// What a marker does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Marker {
    OpensReasoning,
    Label,
    ClosesReasoning,
    /// The call follows it.
    Opener,
    /// It is the call's own first text.
    CallStart,
    /// It stands between calls.
    Separator,
    /// It ends a call or the list of them.
    Closer,
}

pub struct Parser {
    rules: Arc<Rules>,
    state: State,
    /// Text whose meaning depends on what follows.
    held: String,
    /// White space before `held`. It may be dropped if a marker follows.
    space: String,
    /// Newlines are dropped until something else comes.
    drops_newlines: bool,
    events: Events,
}

impl Parser {
    pub fn new(rules: Arc<Rules>) -> Self {
        let state = match rules.channels {
            Some(stage) => State::Channels(Channels::new(stage == Stage::After)),
            None => State::Start,
        };
        Self {
            rules,
            state,
            held: String::new(),
            space: String::new(),
            drops_newlines: false,
            events: Events::default(),
        }
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        self.events.take()
    }

    pub fn push(&mut self, text: &str) {
        text.chars().for_each(|character| self.take(character.into()));
    }

    /// A control token that has no meaning where it stands leaves no text.
    pub fn push_control(&mut self, text: &str) {
        if matches!(self.state, State::Start) {
            self.start();
        }
        let is_awaited = |state: &State| self.markers(state).iter().any(|(marker, _)| *marker == text);
        let has_meaning = match &self.state {
            State::Call(_) | State::Channels(_) => true,
            State::BeforeReasoning => is_awaited(&self.state) || is_awaited(&State::BeforeContent),
            State::BeforeLabel => is_awaited(&State::Reasoning),
            state => is_awaited(state),
        };
        if has_meaning {
            text.chars().for_each(|character| self.take(Symbol { character, is_control: true }));
        }
    }

    /// An answer that `is_cut` in a call, before its arguments, shows nothing of that call.
    pub fn finish(&mut self, is_cut: bool) {
        if is_cut && self.may_hold_call() {
            self.state = State::Done;
        }
        let text = self.take_held();
        match std::mem::replace(&mut self.state, State::Done) {
            State::Reasoning => self.events.push(Event::Reasoning(text)),
            State::Call(scanner) => self.give_up(&scanner.unread()),
            State::Channels(channels) => channels.finish(&mut self.events),
            State::BeforeLabel | State::AfterCall | State::Done => {}
            _ => self.events.push(Event::Content(text)),
        }
    }

    fn may_hold_call(&self) -> bool {
        let Some(calls) = &self.rules.calls else { return false };
        match &self.state {
            State::Call(scanner) => scanner.may_be_call(calls),
            State::Reasoning => false,
            _ => {
                let markers = self.markers(&State::BeforeContent);
                let mut starts = markers.iter().filter(|(_, marker)| *marker != Marker::OpensReasoning);
                !self.held.is_empty() && starts.any(|(text, _)| text.starts_with(&self.held))
            }
        }
    }

    fn start(&mut self) {
        self.state = match self.rules.thinking.map(|thinking| thinking.stage) {
            Some(Stage::Before) => State::BeforeReasoning,
            Some(Stage::Within) => State::Reasoning,
            Some(Stage::After) | None => State::BeforeContent,
        };
        self.drops_newlines = matches!(self.state, State::Reasoning) && !self.rules.spacing.kept_after_open;
    }

    fn take(&mut self, symbol: Symbol) {
        self.drops_newlines &= symbol.character == '\n';
        if self.drops_newlines {
            return;
        }
        let rules = self.rules.clone();
        match &mut self.state {
            State::Start => {
                self.start();
                if !(rules.drop_space && symbol.character == ' ') {
                    self.take(symbol);
                }
            }
            State::Call(scanner) => {
                let Some(calls) = &rules.calls else { return };
                let scanned = scanner.take(symbol, calls);
                self.take_scanned(scanned, calls);
            }
            State::Channels(channels) => {
                let has_call_ended = channels.take(symbol, rules.calls.as_ref(), &mut self.events);
                if has_call_ended && rules.calls.as_ref().is_some_and(|calls| calls.single) {
                    self.state = State::Done;
                }
            }
            State::Done => {}
            _ => self.seek(symbol.character),
        }
    }

    /// What has a meaning in this state.
    fn markers(&self, state: &State) -> Vec<(&'static str, Marker)> {
        let mut markers = Vec::new();
        let interleaves = self.rules.thinking.is_some_and(|thinking| thinking.tags.interleaves);
        if let Some(Thinking { tags: Tags { open, label, close, .. }, .. }) = self.rules.thinking {
            match state {
                State::BeforeReasoning => markers.push((open, Marker::OpensReasoning)),
                State::BeforeLabel => markers.push((label, Marker::Label)),
                State::Reasoning => markers.push((close, Marker::ClosesReasoning)),
                _ if interleaves => markers.push((open, Marker::OpensReasoning)),
                _ => {}
            }
        }
        let Some(calls) = &self.rules.calls else { return markers };
        let may_call = match state {
            State::BeforeContent | State::AfterCall => true,
            State::Content => !calls.only_at_start,
            State::Reasoning => interleaves,
            _ => false,
        };
        if !may_call {
            return markers;
        }
        let syntax = calls.syntax;
        markers.push((syntax.opener, Marker::Opener));
        markers.extend(syntax.other_opener.map(|opener| (opener, Marker::Opener)));
        match (syntax.call, syntax.layout, state) {
            (Call::Pairs(pairs), ..) if pairs.may_lack_opener => markers.push((pairs.before_name, Marker::CallStart)),
            (Call::Object { .. }, Layout::Alone, State::BeforeContent)
            | (Call::Object { .. }, Layout::Alone | Layout::List, State::AfterCall) => {
                markers.push(("{", Marker::CallStart));
            }
            _ => {}
        }
        if matches!(state, State::AfterCall) {
            let is_list = syntax.layout == Layout::List;
            // Nothing but the comma shows where the next name begins.
            let opens_call = is_list && matches!(syntax.call, Call::Pairs(_));
            markers.push((syntax.separator.trim(), if opens_call { Marker::Opener } else { Marker::Separator }));
            markers.push((syntax.closer, Marker::Closer));
            if is_list {
                markers.push(("]", if syntax.closer.is_empty() { Marker::Closer } else { Marker::Separator }));
            }
        }
        markers
    }

    /// Looks for white space and then one of the markers.
    fn seek(&mut self, character: char) {
        let markers = self.markers(&self.state);
        if self.held.is_empty() && character.is_whitespace() && !markers.is_empty() {
            return self.space.push(character);
        }
        self.held.push(character);
        match markers.into_iter().find(|(text, _)| text.starts_with(&self.held)) {
            Some((text, marker)) if text.len() == self.held.len() => self.pass(text, marker),
            Some(_) => {}
            None => match self.state {
                State::BeforeReasoning => self.reread(State::BeforeContent),
                State::BeforeLabel => {
                    self.space.clear();
                    self.reread(State::Reasoning);
                }
                State::Reasoning => self.release(Event::Reasoning),
                _ => {
                    self.state = State::Content;
                    self.release(Event::Content);
                }
            },
        }
    }

    fn pass(&mut self, text: &str, marker: Marker) {
        let rules = self.rules.clone();
        let space = std::mem::take(&mut self.space);
        self.held.clear();
        let is_single = rules.calls.as_ref().is_some_and(|calls| calls.single);
        let has_label = rules.thinking.is_some_and(|thinking| !thinking.tags.label.is_empty());
        match marker {
            Marker::OpensReasoning if has_label => self.state = State::BeforeLabel,
            Marker::OpensReasoning | Marker::Label => {
                self.drops_newlines = !rules.spacing.kept_after_open;
                self.state = State::Reasoning;
            }
            Marker::ClosesReasoning => {
                if rules.spacing.kept_before_close {
                    self.events.push(Event::Reasoning(space));
                }
                self.drops_newlines = !rules.spacing.kept_after_close;
                self.state = State::BeforeContent;
            }
            Marker::Closer if is_single => self.state = State::Done,
            Marker::Closer | Marker::Separator => self.drops_newlines = true,
            Marker::Opener | Marker::CallStart if is_single && self.events.calls() > 0 => self.state = State::Done,
            Marker::Opener => self.begin_call(space, text),
            Marker::CallStart => {
                self.begin_call(space, "");
                self.push(text);
            }
        }
    }

    fn begin_call(&mut self, mut space: String, opener: &str) {
        if self.rules.spacing.kept_before_call && matches!(self.state, State::BeforeContent | State::Content) {
            self.events.push(Event::Content(std::mem::take(&mut space)));
        }
        if let Some(calls) = &self.rules.calls {
            self.state = State::Call(CallScanner::new(space + opener, calls.syntax));
        }
    }

    fn take_scanned(&mut self, scanned: Scanned, calls: &CallRules) {
        self.events.push_call(scanned.name, scanned.arguments);
        if let Some(text) = scanned.not_a_call {
            self.give_up(&text);
            self.state = State::Content;
        } else if scanned.ended {
            let has_closer = !calls.syntax.closer.is_empty() || calls.syntax.layout == Layout::List;
            self.state = if calls.single && !has_closer { State::Done } else { State::AfterCall };
            self.push(&scanned.rest);
        }
    }

    /// What began as a call is content, but for an opener that may as well stand before an answer.
    fn give_up(&mut self, text: &str) {
        let optional = self.rules.calls.as_ref().filter(|calls| calls.syntax.layout == Layout::Alone);
        let text = optional.map_or_else(|| text.to_owned(), |calls| text.replace(calls.syntax.opener, ""));
        self.events.push(Event::Content(text));
    }

    /// Gives out the held text's first character, and looks for a marker again from its second.
    fn release(&mut self, event: fn(String) -> Event) {
        let held = std::mem::take(&mut self.held);
        let mut characters = held.chars();
        let mut text = std::mem::take(&mut self.space);
        text.extend(characters.next());
        self.events.push(event(text));
        self.push(characters.as_str());
    }

    fn reread(&mut self, next: State) {
        self.state = next;
        let text = self.take_held();
        self.push(&text);
    }

    fn take_held(&mut self) -> String {
        std::mem::take(&mut self.space) + &std::mem::take(&mut self.held)
    }
}
