//! The ways in which a model sets its reasoning apart from its answer.

use kvlodge_backend::Token;

use crate::vocabulary::Vocabulary;

/// Reasoning between two tags.
#[derive(Clone, Copy)]
pub struct Tags {
    pub open: &'static str,
    /// A word after the opening tag, which is no part of the reasoning.
    pub label: &'static str,
    pub close: &'static str,
    /// The model may reason again after it has stopped, and may begin a call without closing its reasoning.
    pub interleaves: bool,
}

const THINK: Tags = Tags { open: "<think>", label: "", close: "</think>", interleaves: false };
const MISTRAL: Tags = Tags { open: "[THINK]", close: "[/THINK]", ..THINK };
const GEMMA: Tags = Tags { open: "<|channel>", label: "thought", close: "<channel|>", interleaves: true };

impl Tags {
    pub fn of(template: &str, vocabulary: &Vocabulary) -> Self {
        if template.contains(GEMMA.open) {
            GEMMA
        } else if vocabulary.added(MISTRAL.open).is_some() {
            MISTRAL
        } else {
            THINK
        }
    }

    /// Where `prompt` leaves the model. It `continues` a message that the client began, or opens a turn.
    pub fn stage(&self, prompt: &str, continues: bool) -> Stage {
        let prompt = prompt.trim_end();
        if prompt.strip_suffix(self.label).is_some_and(|rest| rest.ends_with(self.open)) {
            Stage::Within
        } else if continues || prompt.ends_with(self.close) {
            Stage::After
        } else {
            Stage::Before
        }
    }
}

/// Where an answer starts, with respect to its reasoning.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Before,
    Within,
    After,
}

#[derive(Clone, Copy)]
pub struct Thinking {
    pub tags: Tags,
    pub stage: Stage,
}

/// Where a template takes an earlier turn's reasoning.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Field(&'static str),
    /// A part of the content, of type `thinking`.
    Part,
}

/// The white space around reasoning and calls, as a template treats it.
#[derive(Clone, Default)]
pub struct Spacing {
    /// At each of these places the template neither writes nor trims any, so the model's own belongs to its text.
    pub kept_after_open: bool,
    pub kept_before_close: bool,
    pub kept_after_close: bool,
    pub kept_before_call: bool,
    /// What the template writes between the prompt and the opening tag.
    pub lead: Option<Token>,
    /// What it writes between the closing tag and a call, if it writes reasoning at all.
    pub gap: Option<String>,
}
