//! What a template's turns begin with, learned from what it writes between two messages.

use std::sync::LazyLock;

use regex::Regex;

use crate::probe::Junction;
use crate::reasoning::Tags;

/// A tag, a word or any other character.
static ITEM: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?s)<[^<>\s]+>|\[[/\w]+\]|\w+|.").expect("it is valid"));

pub struct Headers(Vec<Header>);

/// A turn begins `offset` bytes into `text`. A header that is missing or plain text is told by what comes before it.
#[derive(PartialEq)]
struct Header {
    text: String,
    offset: usize,
}

fn items(text: &str) -> Vec<&str> {
    ITEM.find_iter(text).map(|item| item.as_str()).collect()
}

fn is_tag(item: &str) -> bool {
    item.len() > 1 && item.starts_with(['<', '['])
}

fn is_blank(item: &str) -> bool {
    item.trim().is_empty()
}

impl Headers {
    /// The first junction leads from a question to its answer, and the second on to the next question.
    pub fn learn(junctions: &[Junction], has_generation_prompt: bool, end_tokens: &[&str], tags: Tags) -> Self {
        let visible = |text| -> Vec<&str> { items(text).into_iter().filter(|item| !is_blank(item)).collect() };
        let mut closers = Vec::new();
        // A template that opens the answer unasked does not show where it closes a turn.
        let mut always_opens = false;
        if let [asked, answered, ..] = junctions {
            // With nothing else between two turns, an end token is the next one's header.
            if visible(&answered.between).len() > 1 {
                closers.extend(end_tokens);
            }
            if let [closer] = visible(&asked.closing)[..] {
                closers.push(closer);
            } else {
                always_opens = !has_generation_prompt;
            }
        }
        let mut headers = Vec::new();
        for junction in junctions {
            let between = items(&junction.between);
            let closed = items(&junction.closing).iter().zip(&between).take_while(|(a, b)| a == b).count();
            let last_visible = between.iter().rposition(|item| !is_blank(item)).unwrap_or(0);
            let closer = between[..last_visible].iter().position(|item| is_tag(item) && closers.contains(item));
            let cut = match closer {
                Some(closer) if always_opens => closer + 1,
                Some(closer) => closed.max(closer + 1),
                None => closed,
            };
            let header = Header::at(&between, cut, tags).filter(|header| !headers.contains(header));
            headers.extend(header);
        }
        Self(headers)
    }

    /// Where turns may begin in a template's own text, in order.
    pub fn find(&self, text: &str) -> Vec<usize> {
        let mut starts = Vec::new();
        for header in &self.0 {
            starts.extend(text.match_indices(&header.text).map(|(at, _)| at + header.offset));
        }
        starts.sort_unstable();
        starts.dedup();
        starts
    }
}

impl Header {
    fn at(between: &[&str], cut: usize, tags: Tags) -> Option<Self> {
        let start = cut + between[cut..].iter().take_while(|item| is_blank(item)).count();
        // What follows the role can differ from turn to turn.
        let mut opening = String::new();
        let mut has_tag = false;
        let mut is_distinct = false;
        for item in &between[start..] {
            let is_reasoning = [tags.open, tags.close].contains(item);
            if is_reasoning || (is_distinct && (is_tag(item) || is_blank(item))) {
                break;
            }
            opening += item;
            has_tag |= is_tag(item);
            is_distinct |= !is_blank(item) && !item.starts_with(char::is_alphanumeric);
        }
        let last_visible = between[..start].iter().rposition(|item| !is_blank(item)).unwrap_or(0);
        let before = match between[last_visible..start].concat() {
            _ if has_tag => String::new(),
            before if opening.is_empty() => before.trim_end().to_owned(),
            before => before,
        };
        let header = Self { offset: before.len(), text: before + &opening };
        header.text.contains(char::is_alphabetic).then_some(header)
    }
}
