//! What a template writes between the texts of two messages.

use serde_json::Value;

use super::{ANSWER, ID, NEXT_QUESTION, Probe, QUESTION, REMINDER, RESULT};

const ARGUMENT: &str = "Xargument";

pub struct Junction {
    /// What follows the first text where its message is the last.
    pub closing: String,
    /// What follows it otherwise, up to the next message's text, name or id.
    pub between: String,
}

impl Probe<'_> {
    /// First from a question to its answer and on to the next question. Empty for an order that the template refuses.
    pub fn junctions(&self) -> Vec<Junction> {
        let [question, mut answer, next, reminder] =
            [("user", QUESTION), ("assistant", ANSWER), ("user", NEXT_QUESTION), ("system", REMINDER)]
                .map(|(role, text)| self.say(role, text));
        let mut call = self.call(&[ID]);
        call["tool_calls"][0]["function"]["arguments"]["x"] = ARGUMENT.into();
        // Some templates insist on it.
        answer["reasoning_content"] = "".into();
        call["reasoning_content"] = "".into();
        let mut result = self.say("tool", RESULT);
        result["tool_call_id"] = ID.into();

        let plain = [question.clone(), answer.clone(), next.clone()];
        let reminded = [question.clone(), answer.clone(), reminder, next.clone()];
        let called = [question.clone(), call, result, answer, next];
        let mut junctions = vec![
            self.junction(&plain, 1, [QUESTION, ANSWER], None),
            self.junction(&plain, 2, [ANSWER, NEXT_QUESTION], None),
            self.junction(&reminded, 2, [ANSWER, REMINDER], None),
            self.junction(&called, 2, [ARGUMENT, RESULT], Some(&self.tools)),
            self.junction(&called, 3, [RESULT, ANSWER], Some(&self.tools)),
        ];
        if self.has_generation_prompt() {
            let between = after(&self.template.probe(&[question], None, true), QUESTION).to_owned();
            junctions.push(Junction { closing: junctions[0].closing.clone(), between });
        }
        junctions
    }

    pub fn has_generation_prompt(&self) -> bool {
        let asked = [self.say("user", QUESTION)];
        self.template.probe(&asked, None, false) != self.template.probe(&asked, None, true)
    }

    /// After the first `count` messages.
    fn junction(&self, messages: &[Value], count: usize, [last, next]: [&str; 2], tools: Option<&[Value]>) -> Junction {
        let closing = after(&self.template.probe(&messages[..count], tools, false), last).to_owned();
        let whole = self.template.probe(messages, tools, true);
        let (between, _) = after(&whole, last).split_once(next).unwrap_or_default();
        // A call's own id may stand before its end.
        let closed = closing.rfind(ID).map_or(0, |at| at + ID.len()).min(between.len());
        let own = |text: &&str| between.get(closed..)?.find(*text).map(|at| closed + at);
        let end = ["probe", ID].iter().filter_map(own).min().unwrap_or(between.len());
        Junction { closing, between: between[..end].to_owned() }
    }
}

fn after<'t>(text: &'t str, last: &str) -> &'t str {
    text.split_once(last).unwrap_or_default().1
}
