//! Where each turn, and each part of a request, begins in its prompt.
//!
//! A template may move, merge or drop what it is given. So the conversation is rendered once more with a label on each
//! text, which shows where the texts went. A turn begins at the last header before its first text.

mod headers;
mod labels;

use std::ops::Range;

pub(crate) use self::headers::Headers;
pub(crate) use self::labels::Labels;
use self::labels::Located;
use crate::tokenizer::Encoded;
use crate::{Conversation, Ending, Piece, Section};

/// The default is that of a raw prompt.
#[derive(Clone, Debug, Default)]
pub struct Outline {
    /// The token at which each turn's header begins. After a generation prompt the last is the answer's, which is the
    /// prompt's length where an answer has no header.
    pub turn_starts: Vec<usize>,
    /// Each with its first token.
    parts: Vec<(usize, Section)>,
}

impl Outline {
    /// What a template writes of its own counts to the part before it, or at the top to the first.
    pub fn part_at(&self, token: usize) -> Section {
        let begun = self.parts.partition_point(|(start, _)| *start <= token);
        self.parts.get(begun.saturating_sub(1)).map_or(Section::Prompt, |(_, section)| *section)
    }

    /// The token after this part and all that the request puts before it. `None` if no other part follows.
    pub fn end_of(&self, part: Section) -> Option<usize> {
        let last = self.parts.iter().rposition(|(_, section)| *section <= part);
        self.parts.get(last.map_or(0, |last| last + 1)).map(|(start, _)| *start)
    }

    /// `located` is in order of position in `text`, which has no marks.
    pub(crate) fn new(
        conversation: &Conversation,
        text: &str,
        encoded: &Encoded,
        located: &[Located],
        headers: &Headers,
    ) -> Self {
        let outline = Self { turn_starts: vec![0], parts: Vec::new() };
        let mut builder = Builder { conversation, text, encoded, headers, outline };
        let mut textless = textless_runs(conversation.messages.len(), located);
        let mut previous: Option<&Located> = None;
        for next in located {
            let gap = previous.map_or(0, |previous| previous.span.end.min(next.span.start))..next.span.start;
            let is_same_message = previous.is_some_and(|previous| previous.message == next.message);
            let skipped = next.message.map_or(0..0, |message| std::mem::take(&mut textless[message]));
            let header = if is_same_message { None } else { builder.add_turns(gap.clone(), skipped, true) };
            // The token that ends a text belongs to it, since a longer text would differ there.
            let earliest = encoded.token_at(gap.start) + 1;
            let first_own = encoded.token_at(gap.end);
            let start = match header {
                Some(header) => header.max(earliest).min(first_own),
                // A template introduces its tools.
                None if next.message.is_none() => earliest,
                None => first_own,
            };
            builder.add_part(start, next.section);
            previous = Some(next);
        }

        let rest = previous.map_or(0, |previous| previous.span.end)..text.len();
        let opens_answer = conversation.ending == Ending::GenerationPrompt;
        let header = builder.add_turns(rest, textless.pop().unwrap_or_default(), opens_answer);
        if opens_answer && header.is_none() {
            builder.add_turn_start(encoded.tokens.len());
        }
        builder.outline
    }
}

struct Builder<'a> {
    conversation: &'a Conversation,
    text: &'a str,
    encoded: &'a Encoded,
    headers: &'a Headers,
    outline: Outline,
}

impl Builder<'_> {
    /// Gives the last headers in `gap` to the `textless` messages and to the turn that follows them, if one does.
    /// Returns that turn's first token.
    fn add_turns(&mut self, gap: Range<usize>, textless: Range<usize>, has_next: bool) -> Option<usize> {
        let found = self.headers.find(&self.text[gap.clone()]);
        let mut starts: Vec<_> = found.iter().map(|offset| self.encoded.token_at(gap.start + offset)).collect();
        let next = starts.pop_if(|_| has_next);
        let paired: Vec<_> = starts.into_iter().rev().zip(textless.rev()).collect();
        for (start, message) in paired.into_iter().rev() {
            self.add_turn_start(start);
            self.add_part(start, self.conversation.sections.of(message, Piece::FIRST));
        }
        next.inspect(|start| self.add_turn_start(*start))
    }

    fn add_turn_start(&mut self, start: usize) {
        // A start token belongs to the first turn.
        if start > 1 && self.outline.turn_starts.last() < Some(&start) {
            self.outline.turn_starts.push(start);
        }
    }

    fn add_part(&mut self, start: usize, section: Section) {
        match self.outline.parts.last() {
            None => self.outline.parts.push((0, section)),
            Some(&(_, last)) if last == section => {}
            Some(&(earlier, _)) => self.outline.parts.push((start.max(earlier), section)),
        }
    }
}

/// For each message, and then for the end, the messages just before it of which no text was found. Those are empty,
/// or have only images, or only what the template drops.
fn textless_runs(messages: usize, located: &[Located]) -> Vec<Range<usize>> {
    let mut has_text = vec![false; messages + 1];
    for message in located.iter().filter_map(|text| text.message) {
        has_text[message] = true;
    }
    let mut runs = Vec::with_capacity(has_text.len());
    let mut first = 0;
    for (message, has_text) in has_text.into_iter().enumerate() {
        runs.push(first..message);
        if has_text {
            first = message + 1;
        }
    }
    runs
}
