//! How a model writes its turns. It is learned by rendering small conversations, never from the model's name.

use kvlodge_backend::Token;

use crate::outline::Headers;
use crate::probe::Probe;
use crate::reasoning::{Place, Spacing, Tags};
use crate::syntax::{CallSyntax, Layout};
use crate::syntaxes::TAGGED;
use crate::template::Template;
use crate::tokenizer::Tokenizer;
use crate::turns::TurnRules;

pub struct Style {
    /// `None` where the template shows no tools, or writes calls in an unknown way.
    pub calls: Option<&'static CallSyntax>,
    /// The opener of a call that kvlodge writes into a message itself, where it may be a control token.
    pub marked_opener: String,
    /// A tool must have a description, if only an empty one.
    pub needs_description: bool,
    /// Content must be a list of parts.
    pub needs_parts: bool,
    pub has_developer_role: bool,
    pub takes_system_message: bool,
    /// The template puts a space before an answer, so the one that the model writes there is no part of it.
    pub space_before_answer: bool,
    pub tags: Tags,
    pub reasoning_place: Place,
    /// A turn with calls may not have both reasoning and content.
    pub has_one_text_before_calls: bool,
    pub spacing: Spacing,
    pub turns: TurnRules,
    pub headers: Headers,
    /// What the template ends an answer or a call with, where that may be none of the model's end tokens.
    pub end_tokens: Vec<Token>,
}

impl Style {
    pub fn of(template: &Template, source: &str, tokenizer: &Tokenizer) -> Self {
        let vocabulary = &tokenizer.vocabulary;
        let probe = Probe::new(template);
        let calls = probe.call_syntax();
        let tags = Tags::of(source, vocabulary);
        let reasoning_place = probe.reasoning_place(tags);
        let end_of_calls = calls.and_then(|syntax| vocabulary.added(syntax.end_token?));
        let end_tokens: Vec<_> = probe.unnamed_end_of_turn(vocabulary).into_iter().chain(end_of_calls).collect();
        let all_ends = vocabulary.end_tokens().iter().chain(&end_tokens);
        let end_texts: Vec<_> = all_ends.filter_map(|&end| str::from_utf8(vocabulary.bytes(end)).ok()).collect();
        Self {
            calls,
            marked_opener: calls.map_or_else(|| TAGGED.opener.to_owned(), |syntax| tokenizer.marked(syntax.opener)),
            needs_description: probe.needs_description(),
            needs_parts: probe.needs_parts,
            has_developer_role: source.contains("'developer'") || source.contains("\"developer\""),
            takes_system_message: probe.takes_system_message(),
            space_before_answer: probe.has_space_before_answer(),
            tags,
            reasoning_place,
            has_one_text_before_calls: probe.has_one_text_before_calls(reasoning_place),
            spacing: probe.spacing(tags, reasoning_place, calls, vocabulary),
            turns: probe.turn_rules(calls),
            headers: Headers::learn(&probe.junctions(), probe.has_generation_prompt(), &end_texts, tags),
            end_tokens,
        }
    }

    /// A template with no syntax of its own is taught the tagged one in the system message.
    pub fn call_syntax(&self) -> &'static CallSyntax {
        self.calls.unwrap_or(&TAGGED)
    }

    /// The white space that a call still needs before it, where the prompt has closed the reasoning.
    pub fn gap_after(&self, prompt: &str) -> &str {
        let (text, written) = prompt.split_at(prompt.trim_end().len());
        let gap = self.spacing.gap.as_deref().filter(|_| text.ends_with(self.tags.close));
        gap.and_then(|gap| gap.strip_prefix(written)).unwrap_or_default()
    }

    pub fn has_channels(&self) -> bool {
        self.call_syntax().layout == Layout::Message
    }
}
