//! Learns how a template writes reasoning, and the white space around it.

use serde_json::Value;

use super::{ANSWER, ID, Probe, QUESTION};
use crate::messages::add_reasoning;
use crate::reasoning::{Place, Spacing, Tags};
use crate::syntax::CallSyntax;
use crate::vocabulary::Vocabulary;

const THOUGHT: &str = "Xthought";
const USUAL_PLACE: Place = Place::Field("reasoning_content");

impl Probe<'_> {
    pub fn reasoning_place(&self, tags: Tags) -> Place {
        let is_shown = |place: &Place| {
            // A template that knows no parts may print their list as it is.
            let shown = if *place == Place::Part { format!("{}{THOUGHT}", tags.open) } else { THOUGHT.into() };
            [false, true].into_iter().any(|calls| self.reasoned(*place, THOUGHT, "", calls).contains(&shown))
        };
        [USUAL_PLACE, Place::Field("thinking"), Place::Part].into_iter().find(is_shown).unwrap_or(USUAL_PLACE)
    }

    pub fn has_one_text_before_calls(&self, place: Place) -> bool {
        self.reasoned(place, THOUGHT, "", true).contains(THOUGHT)
            && self.reasoned(place, THOUGHT, ANSWER, true).is_empty()
    }

    pub fn spacing(&self, tags: Tags, place: Place, calls: Option<&CallSyntax>, vocabulary: &Vocabulary) -> Spacing {
        let Tags { open, close, .. } = tags;
        let plain = self.reasoned(place, THOUGHT, ANSWER, calls.is_some());
        let padded = self.reasoned(place, &format!("\n{THOUGHT}\n"), &format!("\n{ANSWER}\n"), calls.is_some());
        let keeps = |before: &str, after: &str| {
            plain.contains(&format!("{before}{after}")) && padded.contains(&format!("{before}\n{after}"))
        };
        let asked = self.render(&[self.say("user", QUESTION)], calls.is_some());
        let lead = plain.strip_prefix(&asked).and_then(|answer| answer.split_once(open)).map(|(lead, _)| lead);
        let lead = lead.filter(|lead| !lead.is_empty() && lead.trim().is_empty());
        let only_call = self.reasoned(place, THOUGHT, "", true);
        let gap = calls.and_then(|syntax| {
            let (_, after_thought) = only_call.split_once(THOUGHT)?.1.split_once(close)?;
            after_thought.split_once(syntax.opener).map(|(gap, _)| gap.to_owned())
        });
        Spacing {
            kept_after_open: keeps(open, THOUGHT),
            kept_before_close: keeps(THOUGHT, close),
            kept_after_close: keeps(close, ANSWER),
            kept_before_call: calls.is_some_and(|syntax| keeps(ANSWER, syntax.opener)),
            lead: lead.and_then(|lead| vocabulary.spelled(lead)),
            gap: gap.filter(|gap| gap.trim().is_empty()),
        }
    }

    /// A question, and an answer that has reasoning and perhaps a call.
    fn reasoned(&self, place: Place, thought: &str, text: &str, calls: bool) -> String {
        let mut answer: Value = self.say("assistant", text);
        if calls {
            answer["tool_calls"] = self.call(&[ID])["tool_calls"].take();
        }
        add_reasoning(&mut answer, thought, place);
        self.render(&[self.say("user", QUESTION), answer], calls)
    }
}
