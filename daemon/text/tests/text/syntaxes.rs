//! What holds for every call syntax, checked against what its template writes.

use kvlodge_backend::Token;
use kvlodge_text::{Conversation, Message, Processor, Prompt, Role, Tool, ToolCall, ToolChoice};
use rand::prelude::*;
use serde_json::{Value, json};

use crate::families::{FAMILIES, Reply, SCOPE, ask, fixture, load, refusal, rendered, spell, vocabulary};
use crate::grammars::babble;
use crate::streams::spell_at_random;
use crate::templates::tools;

const THOUGHT: &str = "I should save it.";
/// The families whose arguments are not JSON.
const OWN_NOTATIONS: [&str; 4] = ["function-tags", "glm", "gemma4", "python-calls"];

fn asking(tools: Vec<Tool>) -> Conversation {
    let kwargs = [("enable_thinking", json!(true)), ("date_string", json!("1 May 2031"))];
    let template_kwargs = kwargs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
    Conversation { tools, template_kwargs, ..ask("Save it.") }
}

/// The conversation once a client has sent the reply back, with a result for each call.
pub fn with_reply(asked: &Conversation, reply: &Reply) -> Conversation {
    let id = |number: usize| format!("a1b2c3d4{number}");
    let calls = reply.calls.iter().cloned().enumerate();
    let tool_calls = calls.map(|(number, (name, arguments))| ToolCall { id: id(number), name, arguments }).collect();
    let reasoning = Some(reply.reasoning.clone()).filter(|reasoning| !reasoning.is_empty());
    let result = |number| Message { tool_call_id: Some(id(number)), ..Message::text(Role::Tool, "Done") };
    let mut conversation = asked.clone();
    conversation.messages.push(Message { reasoning, tool_calls, ..Message::text(Role::Assistant, &reply.content) });
    conversation.messages.extend((0..reply.calls.len()).map(result));
    conversation
}

/// What a model generates that writes this reply as its template does.
fn generated(processor: &Processor, asked: &Conversation, reply: &Reply) -> Vec<Token> {
    let before = rendered(processor, asked);
    let after = rendered(processor, &with_reply(asked, reply));
    let text = after.strip_prefix(&before).unwrap_or_else(|| panic!("{after:?} does not start with {before:?}"));
    spell(processor, text).into_iter().take_while(|token| !processor.end_tokens().contains(token)).collect()
}

fn parsed(calls: &[(String, String)]) -> Vec<(&str, Value)> {
    let parse = |text: &str| serde_json::from_str(text).unwrap_or_else(|cause| panic!("{cause}: {text}"));
    calls.iter().map(|(name, arguments)| (name.as_str(), parse(arguments))).collect()
}

fn is_accepted(prompt: &Prompt, tokens: &[Token], size: usize) -> bool {
    let mut constraint = prompt.answer.constraint().unwrap();
    tokens.iter().all(|&token| {
        kvlodge_backend::is_allowed(&constraint.mask(size).unwrap(), token) && constraint.accept(token).is_ok()
    })
}

/// Calls that the template writes are read back however they are cut, render the same again, and may be forced.
pub fn assert_speaks_its_template_s_syntax(processor: &Processor) {
    let agents = fixture("agents");
    let arguments = agents["arguments"].to_string();
    let calls = [("write_file", arguments.as_str()), ("time", "{}")];
    let mut asked = asking(tools(&agents["tools"]));
    assert_reads_back(processor, asked.clone(), &Reply::new(THOUGHT, "", &calls));

    asked.template_kwargs.insert("enable_thinking".into(), false.into());
    let unreasoned = Reply::new("", "", &calls);
    // Some templates end the prompt otherwise than they begin a turn without reasoning.
    if rendered(processor, &with_reply(&asked, &unreasoned)).starts_with(&rendered(processor, &asked)) {
        assert_reads_back(processor, asked, &unreasoned);
    }
}

fn assert_reads_back(processor: &Processor, asked: Conversation, sent: &Reply) {
    let tokens = generated(processor, &asked, sent);
    let text = processor.decode(&tokens).text;
    let prompt = processor.chat(&asked, SCOPE).unwrap();

    let reply = Reply::to(&prompt, &tokens);
    // Some templates give the second call a turn of its own, and some leave reasoning out.
    let calls = if text.contains("time") { 2 } else { 1 };
    assert_eq!(parsed(&reply.calls), parsed(&sent.calls[..calls]), "{text}");
    assert_eq!(reply.reasoning, if text.contains(THOUGHT) { THOUGHT } else { "" }, "{text}");
    assert_eq!(reply.content, "", "{text}");
    assert_eq!(generated(processor, &asked, &reply), tokens, "{text}");

    assert_cuts_do_not_matter(processor, &prompt, &tokens);
    let forced = processor.chat(&Conversation { tool_choice: ToolChoice::Required, ..asked }, SCOPE).unwrap();
    // A forced call has no id after its arguments, and does not escape what is printable.
    if !text.contains(r#""id": "#) && !text.contains(r"\u") {
        assert!(is_accepted(&forced, &tokens, vocabulary(processor).len()), "{text} cannot be forced");
        assert_eq!(Reply::to(&forced, &tokens), reply);
    }
}

pub fn assert_cuts_do_not_matter(processor: &Processor, prompt: &Prompt, tokens: &[Token]) {
    let whole = Reply::to(prompt, tokens);
    let vocabulary = vocabulary(processor);
    let mut rng = StdRng::seed_from_u64(10);
    let is_control = |token: Token| {
        let text = processor.decode(&[token]).text;
        text.len() > 2 && !Reply::to_raw_prompt(processor, &[token]).content.contains(&text)
    };
    let text_tokens: Vec<_> = vocabulary.iter().copied().filter(|(token, _)| !is_control(*token)).collect();
    for _ in 0..4 {
        let mut respelled = Vec::new();
        for run in tokens.chunk_by(|one, next| !is_control(*one) && !is_control(*next)) {
            let bytes: Vec<u8> = run.iter().flat_map(|&token| processor.token_bytes(token)).copied().collect();
            respelled.extend(if is_control(run[0]) {
                run.to_vec()
            } else {
                spell_at_random(&text_tokens, &bytes, &mut rng)
            });
        }
        assert_eq!(Reply::to(prompt, &respelled), whole);
    }
    for length in 0..tokens.len() {
        let cut = Reply::cut_short(prompt, &tokens[..length]);
        assert_eq!(cut.content.trim(), "", "{:?}", processor.decode(&tokens[..length]).text);
        for ((name, arguments), (whole_name, whole_arguments)) in cut.calls.iter().zip(&whole.calls) {
            assert_eq!(name, whole_name);
            assert!(whole_arguments.starts_with(arguments.trim_end_matches('\u{fffd}')), "{arguments}");
        }
    }
}

#[test]
fn each_family_speaks_its_template_s_syntax() {
    // A model that is only taught a syntax is forced to make one call, not two.
    for family in FAMILIES.into_iter().filter(|family| *family != "plain") {
        println!("{family}");
        assert_speaks_its_template_s_syntax(&load(family));
    }
}

fn forcing(parameters: Value, strict: bool) -> Conversation {
    let tool = Tool { name: "f".into(), description: None, parameters: Some(parameters), strict };
    let mut conversation = Conversation { tool_choice: ToolChoice::Named("f".into()), ..asking(vec![tool]) };
    conversation.template_kwargs.insert("enable_thinking".into(), false.into());
    conversation
}

/// Whatever a model picks, a forced call has arguments of the schema's types and within its limits.
pub fn assert_forced_calls_fit_their_schema(processor: &Processor) {
    let short = json!({"type": "string", "maxLength": 3});
    let node = json!({
        "type": "object",
        "properties": {"name": short, "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
        "required": ["name", "next"],
        "additionalProperties": false,
    });
    let schema = json!({
        "$defs": {"node": node, "digits": {"type": "string", "pattern": "^[0-9]{2}$"}},
        "properties": {
            "zip": {"$ref": "#/$defs/digits"},
            "day": {"type": "string", "format": "date"},
            "count": {"type": "integer", "minimum": 3, "maximum": 12},
            "unit": {"enum": ["°C", 7, false]},
            "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
            "list": {"allOf": [{"$ref": "#/$defs/node"}], "description": "A list"},
            "note": short,
        },
        "required": ["zip", "day", "count", "unit", "flags", "list"],
    });
    let prompt = processor.chat(&forcing(schema, true), SCOPE).unwrap();
    let mut rng = StdRng::seed_from_u64(11);
    for _ in 0..5 {
        let reply = babble(processor, &prompt, "", &mut rng);
        let [("f", arguments)] = &parsed(&reply.calls)[..] else { panic!("{reply:?}") };
        let length = |text: &Value| text.as_str().unwrap().chars().count();
        assert_eq!(reply.content, "");
        assert_eq!(length(&arguments["zip"]), 2);
        assert_eq!(length(&arguments["day"]), 10);
        assert!((3.0..=12.0).contains(&arguments["count"].as_f64().unwrap()));
        assert!([json!("°C"), json!(7), json!(false)].contains(&arguments["unit"]));
        let flags = arguments["flags"].as_array().unwrap();
        assert!((1..=2).contains(&flags.len()) && flags.iter().all(Value::is_boolean));
        let mut node = &arguments["list"];
        while !node.is_null() {
            assert!(length(&node["name"]) <= 3);
            node = node.get("next").unwrap();
        }
        assert!(arguments.get("note").is_none_or(|note| length(note) <= 3));
    }
}

#[test]
fn a_forced_call_fits_its_schema_in_each_notation() {
    for family in OWN_NOTATIONS.into_iter().chain(["harmony", "granite3"]) {
        println!("{family}");
        assert_forced_calls_fit_their_schema(&load(family));
    }
}

#[test]
fn a_forced_call_may_have_any_value_and_any_key_that_its_schema_leaves_open() {
    let open = json!({"properties": {"a": {}, "b": {"type": "object"}}, "additionalProperties": {"type": "integer"}});
    let arguments = r#"{"a": [1, {"k": "v"}, null], "b": {"c": {"d": true}, "e": "x"}, "other": 5}"#;
    for family in OWN_NOTATIONS {
        let processor = load(family);
        let asked = Conversation { template_kwargs: Default::default(), ..forcing(open.clone(), true) };
        let prompt = processor.chat(&asked, SCOPE).unwrap();
        let size = vocabulary(&processor).len();
        let tokens = |arguments| generated(&processor, &asked, &Reply::new(THOUGHT, "", &[("f", arguments)]));
        assert!(is_accepted(&prompt, &tokens(arguments), size), "{family}");
        assert_eq!(Reply::to(&prompt, &tokens(arguments)).calls[0].1, arguments, "{family}");
        assert!(!is_accepted(&prompt, &tokens(r#"{"other": "x"}"#), size), "{family}");
        assert!(!is_accepted(&prompt, &tokens(r#"{"b": 1}"#), size), "{family}");
    }
}

#[test]
fn what_a_notation_cannot_enforce_is_refused_only_in_a_strict_tool() {
    let processor = load("gemma4");
    let with = |schema: &Value| json!({"properties": {"a": schema}, "required": ["a"]});
    for (schema, cause) in [
        (json!({"type": "array", "uniqueItems": true}), "`uniqueItems`"),
        (json!({"type": "string", "format": "email"}), "`format`"),
        (json!({"type": "string", "pattern": "(?!a)"}), "regex"),
        (json!({"allOf": [{"minimum": 1}, {"minimum": 2}]}), "`allOf`"),
    ] {
        processor.chat(&forcing(with(&schema), false), SCOPE).unwrap();
        let message = refusal(&processor, &forcing(with(&schema), true));
        assert!(message.contains("in the tool `f`") && message.contains(cause), "{message}");
    }
    let choice = json!({"anyOf": [{"minimum": 1}, {"maximum": 0}]});
    let doubling = (0..30).fold(json!({}), |items, _| json!({"items": items, "anyOf": choice["anyOf"]}));
    for (schema, cause) in [
        (json!({"$ref": "#/missing"}), "refers to nothing"),
        (json!({"type": "strng"}), "strng"),
        (json!({"enum": []}), "nothing satisfies it"),
        (doubling, "too large"),
    ] {
        let message = refusal(&processor, &forcing(with(&schema), false));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_name_that_a_syntax_cannot_hold_is_not_forced() {
    for (family, name) in [("function-tags", "a>b"), ("python-calls", "a(b"), ("gemma4", "a{b"), ("harmony", "a b")] {
        let tool = Tool { name: name.into(), description: None, parameters: None, strict: false };
        let forced = Conversation { tool_choice: ToolChoice::Required, ..asking(vec![tool]) };
        assert!(refusal(&load(family), &forced).contains("cannot be forced"), "{family}");
    }
}

#[test]
fn a_call_that_was_cut_short_can_be_sent_back() {
    for family in FAMILIES {
        let cut = Reply::new("", "", &[("write_file", r#"{"text": "unfini"#)]);
        let text = rendered(&load(family), &with_reply(&asking(tools(&fixture("agents")["tools"])), &cut));
        assert!(text.contains("Done"), "{family}");
    }
}
