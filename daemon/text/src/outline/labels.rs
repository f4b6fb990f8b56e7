//! Finds where a template wrote each text, from a second rendering in which each has a label.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use crate::turns::without_image_files;
use crate::{Conversation, Part, Piece, Section};

/// A label goes after these, since templates trim texts and ask how they begin.
static LEAD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^(?:\s|<[^<>\s]+>)*").expect("it is valid"));

pub struct Labels<'a> {
    /// A label is this, a text's number, and `x`. No escaping changes it, and no user's text holds it.
    stem: String,
    texts: Vec<Text<'a>>,
}

struct Text<'a> {
    /// What stands before the label.
    lead: &'a str,
    rest: &'a str,
    message: Option<usize>,
    section: Section,
}

pub struct Located {
    /// As far as the text was written unchanged.
    pub span: Range<usize>,
    /// `None` for the tools.
    pub message: Option<usize>,
    pub section: Section,
}

impl<'a> Labels<'a> {
    /// Also gives the labelled conversation. The tools and each call are labelled in a name.
    pub fn attach(conversation: &'a Conversation) -> (Self, Conversation) {
        let mut labels = Self { stem: format!("x{:016x}x", rand::random::<u64>()), texts: Vec::new() };
        let mut tools = conversation.tools.clone();
        if let Some(first) = conversation.tools.first() {
            labels.insert(&mut tools[0].name, &first.name, None, Section::Tools);
        }
        let mut messages = Vec::with_capacity(conversation.messages.len());
        for (index, original) in conversation.messages.iter().enumerate() {
            let mut message = without_image_files(original);
            let mut insert = |copy: &mut String, text: &'a str, piece| {
                labels.insert(copy, text, Some(index), conversation.sections.of(index, piece));
            };
            if let (Some(copy), Some(reasoning)) = (&mut message.reasoning, &original.reasoning) {
                insert(copy, reasoning, Piece::Reasoning);
            }
            for (number, parts) in message.content.iter_mut().zip(&original.content).enumerate() {
                if let (Part::Text(copy), Part::Text(text)) = parts {
                    insert(copy, text, Piece::Content(number));
                }
            }
            for (number, (copy, call)) in message.tool_calls.iter_mut().zip(&original.tool_calls).enumerate() {
                insert(&mut copy.name, &call.name, Piece::Call(number));
            }
            messages.push(message);
        }
        let template_kwargs = conversation.template_kwargs.clone();
        let ending = conversation.ending;
        (labels, Conversation { messages, tools, template_kwargs, ending, ..Conversation::default() })
    }

    fn insert(&mut self, copy: &mut String, text: &'a str, message: Option<usize>, section: Section) {
        let text = text.trim_end();
        let (lead, rest) = text.split_at(LEAD.find(text).map_or(0, |lead| lead.end()));
        if !rest.is_empty() {
            copy.insert_str(lead.len(), &format!("{}{}x", self.stem, self.texts.len()));
            self.texts.push(Text { lead, rest, message, section });
        }
    }

    /// Where each text first stands in `plain`, in order. If the labels have changed what the template wrote, the texts
    /// between the first and the last difference are left out.
    pub fn locate(&self, labelled: &str, plain: &str) -> Vec<Located> {
        let (stripped, places) = self.strip(labelled);
        let same_start = common_len(stripped.bytes(), plain.bytes());
        let same_end = common_len(stripped.bytes().skip(same_start).rev(), plain.bytes().skip(same_start).rev());
        let mut is_found = vec![false; self.texts.len()];
        let mut located = Vec::new();
        for (place, number) in places {
            let at = match stripped.len() - place {
                _ if place <= same_start => place,
                left if left <= same_end => plain.len() - left,
                _ => continue,
            };
            if is_found[number] || !plain.is_char_boundary(at) {
                continue;
            }
            is_found[number] = true;
            let Text { lead, rest, message, section } = self.texts[number];
            let start = plain[..at].strip_suffix(lead.trim_start()).map_or(at, str::len);
            let end = plain.floor_char_boundary(at + common_len(plain[at..].bytes(), rest.bytes()));
            located.push(Located { span: start..end, message, section });
        }
        located
    }

    /// The text without labels, and the place and number of each.
    fn strip(&self, labelled: &str) -> (String, Vec<(usize, usize)>) {
        let mut sections = labelled.split(&self.stem);
        let mut stripped = sections.next().unwrap_or_default().to_owned();
        let mut places = Vec::new();
        for section in sections {
            let (number, after) = section.split_once('x').unwrap_or(("", section));
            let number = number.parse().ok().filter(|number| *number < self.texts.len());
            places.extend(number.map(|number| (stripped.len(), number)));
            stripped += after;
        }
        (stripped, places)
    }
}

fn common_len(a: impl Iterator<Item = u8>, b: impl Iterator<Item = u8>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}
