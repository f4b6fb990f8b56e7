//! Which field of a request each piece of a conversation came from.

use std::collections::BTreeMap;
use std::fmt;

/// A part of a request, in the order in which the APIs say that a prompt is built.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Tools,
    System,
    Instructions,
    /// A raw prompt, or turns that an earlier request brought.
    Prompt,
    Message(usize),
    Input(usize),
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tools => f.write_str("tools"),
            Self::System => f.write_str("system"),
            Self::Instructions => f.write_str("instructions"),
            Self::Prompt => f.write_str("prompt"),
            Self::Message(index) => write!(f, "messages[{index}]"),
            Self::Input(index) => write!(f, "input[{index}]"),
        }
    }
}

/// A place in a [`Message`](crate::Message).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Piece {
    Reasoning,
    Content(usize),
    Call(usize),
}

impl Piece {
    pub const FIRST: Self = Self::Reasoning;
}

/// By default, each message is the request's message of the same number.
#[derive(Clone, Debug, Default)]
pub struct Sections(BTreeMap<(usize, Piece), Section>);

impl Sections {
    /// It holds from that piece of that message on, up to the next that is set.
    pub fn set(&mut self, message: usize, piece: Piece, section: Section) {
        self.0.insert((message, piece), section);
    }

    pub fn of(&self, message: usize, piece: Piece) -> Section {
        let latest = self.0.range(..=(message, piece)).next_back();
        latest.map_or(Section::Message(message), |(_, section)| *section)
    }
}
