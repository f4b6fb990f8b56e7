//! Learns how a template behaves, by rendering small conversations.

mod junctions;
mod reasoning;

use kvlodge_backend::Token;
use serde_json::{Value, json};

pub use self::junctions::Junction;
use crate::Role;
use crate::syntax::{CallSyntax, SAMPLE_ID as ID};
use crate::syntaxes::SYNTAXES;
use crate::template::Template;
use crate::turns::TurnRules;
use crate::vocabulary::Vocabulary;

// The messages' texts, which no template has of its own.
const RULES: &str = "Xrules";
const QUESTION: &str = "Ping";
const ANSWER: &str = "Pong";
const RESULT: &str = "Xresult";
const REMINDER: &str = "Xreminder";
const NEXT_QUESTION: &str = "Xnext";
const NEXT_ANSWER: &str = "Xdone";
const LAST_QUESTION: &str = "Xlast";
const DESCRIPTION: &str = "Described";
const SECOND_ID: &str = "987654321";

pub struct Probe<'a> {
    template: &'a Template,
    pub needs_parts: bool,
    tools: [Value; 1],
}

impl<'a> Probe<'a> {
    pub fn new(template: &'a Template) -> Self {
        let plain = template.probe(&[json!({"role": "user", "content": QUESTION})], None, true);
        let parameters =
            json!({"type": "object", "properties": {"x": {"type": "integer", "description": "X"}}, "required": ["x"]});
        let function = json!({"name": "probe", "description": DESCRIPTION, "parameters": parameters});
        Self {
            template,
            needs_parts: !plain.contains(QUESTION),
            tools: [json!({"type": "function", "function": function})],
        }
    }

    /// The syntax in which the template writes a call exactly, or else one in which it begins it.
    pub fn call_syntax(&self) -> Option<&'static CallSyntax> {
        let called = |arguments: &Value| {
            let mut call = self.call(&[ID]);
            call["tool_calls"][0]["function"]["arguments"] = arguments.clone();
            self.render(&[self.say("user", QUESTION), call], true)
        };
        let written =
            |syntax: &CallSyntax, arguments: &Value| syntax.write(syntax.opener, &[("probe", arguments.clone())]);
        let compact = |text: String| text.split_whitespace().collect::<String>();

        let simple = json!({"x": 1});
        let simple_call = compact(called(&simple));
        let begins_call = |syntax: &&CallSyntax| {
            let text = compact(written(syntax, &simple));
            text.rfind('x').is_some_and(|key| simple_call.contains(&text[..=key]))
        };
        let varied = json!({"a": "it's", "b": true, "c": null, "d": ["x"], "e": {"k": 1}});
        let varied_call = called(&varied);
        let exact = SYNTAXES.iter().filter(begins_call).find(|syntax| varied_call.contains(&written(syntax, &varied)));
        let is_asked_for = |syntax: &&CallSyntax| !syntax.is_written_by_template && simple_call.contains(syntax.opener);
        let known = exact.or_else(|| SYNTAXES.iter().find(begins_call)).or_else(|| SYNTAXES.iter().find(is_asked_for));
        known.filter(|_| simple_call.contains(DESCRIPTION))
    }

    pub fn takes_system_message(&self) -> bool {
        let question = self.say("user", QUESTION);
        let with_system = self.render(&[self.say("system", RULES), question.clone()], false);
        !with_system.is_empty() || self.render(&[question], false).is_empty()
    }

    pub fn needs_description(&self) -> bool {
        let mut tools = self.tools.clone();
        if let Some(function) = tools[0]["function"].as_object_mut() {
            function.shift_remove("description");
        }
        self.template.probe(&[self.say("user", QUESTION)], Some(&tools), true).is_empty()
    }

    pub fn has_space_before_answer(&self) -> bool {
        let opening = self.render(&[self.say("user", QUESTION)], false);
        let answered = self.render(&[self.say("user", QUESTION), self.say("assistant", ANSWER)], false);
        answered.strip_prefix(&opening).is_some_and(|rest| rest.starts_with(&format!(" {ANSWER}")))
    }

    /// A template that does not know tools gets calls as text, and results as a user's messages.
    pub fn turn_rules(&self, calls: Option<&CallSyntax>) -> TurnRules {
        let knows_tools = calls.is_some();
        let writes_calls = calls.is_some_and(|syntax| syntax.is_written_by_template);
        let [rules, question, answer, next] =
            [("system", RULES), ("user", QUESTION), ("assistant", ANSWER), ("user", NEXT_QUESTION)]
                .map(|(role, text)| self.say(role, text));
        let result = |id: &str| {
            let mut result = self.say("tool", RESULT);
            result["tool_call_id"] = id.into();
            result
        };
        let shows = |messages: &[Value], text: &str| self.render(messages, knows_tools).contains(text);

        let asked = [rules.clone(), question.clone()];
        let answered = [rules.clone(), question.clone(), answer];
        let called = [rules, question.clone(), self.call(&[ID]), result(ID)];
        let before_system = [
            (Role::System, &asked[..1], RULES),
            (Role::User, &asked[..], QUESTION),
            (Role::Assistant, &answered[..], ANSWER),
            if knows_tools { (Role::Tool, &called[..], RESULT) } else { (Role::Tool, &asked[..], QUESTION) },
        ];
        let kept = before_system.into_iter().filter(|(_, before, text)| self.keeps_system(before, text, knows_tools));

        let interrupted = [&called[1..], std::slice::from_ref(&next)].concat();
        let reminded = [&called[..3], &[self.say("system", REMINDER)], &called[3..]].concat();
        let mut called_twice = [question.clone(), self.call(&[ID, SECOND_ID]), result(ID), result(SECOND_ID)];
        called_twice[1]["tool_calls"][1]["function"]["arguments"]["x"] = NEXT_ANSWER.into();
        TurnRules {
            system_after_call: !knows_tools || shows(&reminded, RESULT),
            system_after: kept.map(|(role, ..)| role).collect(),
            user_after_result: !knows_tools || shows(&interrupted, NEXT_QUESTION),
            several_calls: !writes_calls || shows(&called_twice, NEXT_ANSWER),
            empty_answer: shows(&[question, self.say("assistant", ""), next], NEXT_QUESTION),
            system_needs_user_last: shows(&asked, RULES) && shows(&answered, ANSWER) && !shows(&answered, RULES),
        }
    }

    /// Whether a system message stays after `before`, whose last text is `text`, also once the conversation goes on.
    fn keeps_system(&self, before: &[Value], text: &str, knows_tools: bool) -> bool {
        let reminded = [before, &[self.say("system", REMINDER)]].concat();
        let stays = |later: &[(&str, &str)], with_tools: bool| {
            let mut messages = reminded.clone();
            messages.extend(later.iter().map(|(role, text)| self.say(role, text)));
            let whole = self.render(&messages, with_tools);
            let texts = [text, REMINDER].into_iter().chain(later.first().map(|(_, text)| *text));
            let places: Vec<_> = texts.map(|text| whole.find(text)).collect();
            places[0].is_some() && places.is_sorted()
        };
        let exchange = [("user", NEXT_QUESTION), ("assistant", NEXT_ANSWER), ("user", LAST_QUESTION)];
        let mut sequels = vec![&exchange[..]];
        if text != RULES {
            sequels.push(&[]);
        }
        if text == QUESTION || text == RESULT {
            sequels.push(&exchange[1..]);
        }
        sequels.into_iter().all(|later| stays(later, false) && stays(later, knows_tools))
    }

    pub fn unnamed_end_of_turn(&self, vocabulary: &Vocabulary) -> Option<Token> {
        let messages = [self.say("user", QUESTION), self.say("assistant", ANSWER), self.say("user", NEXT_QUESTION)];
        let continued = self.render(&messages, false);
        let (between_turns, _) = continued.split_once(ANSWER)?.1.split_once(NEXT_QUESTION)?;
        let ends = vocabulary.end_tokens();
        let end_texts = ends.iter().filter_map(|&end| str::from_utf8(vocabulary.bytes(end)).ok());
        if end_texts.filter(|text| !text.is_empty()).any(|text| between_turns.contains(text)) {
            return None;
        }
        // Some templates end the last answer in a way of its own, and some write nothing but the next turn's start.
        let closed = self.render(&messages[..2], false);
        let closing = closed.split_once(ANSWER).map_or("", |(_, closing)| closing);
        let token = [closing, between_turns].into_iter().find_map(|text| vocabulary.added_at_start(text.trim_start()));
        token.filter(|token| !ends.contains(token))
    }

    /// Opens the assistant's turn, unless that is the last.
    fn render(&self, messages: &[Value], with_tools: bool) -> String {
        let opens_turn = messages.last().is_some_and(|last| last["role"] != "assistant");
        self.template.probe(messages, with_tools.then_some(&self.tools[..]), opens_turn)
    }

    fn say(&self, role: &str, text: &str) -> Value {
        let content = if self.needs_parts { json!([{"type": "text", "text": text}]) } else { json!(text) };
        json!({"role": role, "content": content})
    }

    fn call(&self, ids: &[&str]) -> Value {
        let call = |id| json!({"id": id, "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}});
        let mut message = self.say("assistant", "");
        message["tool_calls"] = ids.iter().map(call).collect();
        message
    }
}
