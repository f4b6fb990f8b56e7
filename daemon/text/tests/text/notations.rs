//! What models write in the syntaxes that are not JSON, where that is not just what their templates write.

use kvlodge_text::{Conversation, Ending, Event, Message, ResponseFormat, Role, Scope, Stops, Tool, ToolChoice};
use rand::prelude::*;
use serde_json::{Value, json};

use crate::families::{FAMILIES, Reply, SCOPE, ask, ask_with_tools, load, read, rendered, spell, vocabulary};
use crate::grammars::babble;
use crate::streams::spell_at_random;
use crate::syntaxes::{assert_cuts_do_not_matter, with_reply};

const BERN: (&str, &str) = ("weather", r#"{"city": "Bern"}"#);

fn unthinking(conversation: Conversation) -> Conversation {
    let template_kwargs = [("enable_thinking".to_owned(), false.into())].into_iter().collect();
    Conversation { template_kwargs, ..conversation }
}

#[test]
fn bare_text_gets_its_type_from_the_schema() {
    let optional = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    let processor = load("function-tags");
    for (schema, text, expected) in [
        (json!({"type": "string"}), "12", r#""12""#),
        (json!({"type": "string"}), "\n a \n", r#""\n a \n""#),
        (json!({"type": "string"}), "a\n</parameter>\nb", r#""a\n</parameter>\nb""#),
        (json!({"enum": ["1", "null"]}), "null", r#""null""#),
        (json!({"$ref": "#/$defs/text"}), "true", r#""true""#),
        (json!({"$ref": "#/properties/a"}), "true", "true"),
        (json!({"type": "integer"}), " 12345678901234567890123 ", "12345678901234567890123"),
        (json!({"type": "integer"}), "twelve", r#""twelve""#),
        (json!({"type": "boolean"}), "False", "false"),
        (json!({"type": "array"}), "['a', (1, None)]", r#"["a", [1, null]]"#),
        (optional.clone(), "None", "null"),
        (optional, "12", r#""12""#),
        (json!({"type": ["string", "integer"]}), "12", "12"),
        (json!({}), r#"{"a":1}"#, r#"{"a":1}"#),
        (json!({}), "[draft]", r#""[draft]""#),
        (json!({}), r#""quoted""#, r#""\"quoted\"""#),
    ] {
        let parameters = json!({"$defs": {"text": {"type": "string"}}, "properties": {"a": schema}});
        let tool = Tool { name: "f".into(), description: None, parameters: Some(parameters), strict: false };
        let prompt = processor.chat(&unthinking(Conversation { tools: vec![tool], ..ask("Hi") }), SCOPE).unwrap();
        let call = format!("<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>");
        let arguments = format!(r#"{{"a": {expected}}}"#);
        assert_eq!(Reply::to(&prompt, &spell(&processor, &call)), Reply::new("", "", &[("f", &arguments)]), "{schema}");
    }
}

/// Reading the shared part again for each property would take billions of steps.
#[test]
fn a_part_of_a_schema_that_many_properties_share_is_read_once() {
    let processor = load("function-tags");
    let properties = (0..20_000).map(|number| (format!("p{number}"), json!({"$ref": "#/$defs/shared"})));
    let shared = json!({"$ref": format!("#/{}", "~1".repeat(250_000)), "type": vec![0; 100_000], "const": "1"});
    let parameters = json!({"$defs": {"shared": shared}, "properties": Value::from_iter(properties)});
    let tool = Tool { name: "f".into(), description: None, parameters: Some(parameters), strict: false };
    let asked = unthinking(Conversation { tools: vec![tool], ..ask("Hi") });
    let prompt = processor.chat(&asked, Scope { context: 1 << 22, ..SCOPE }).unwrap();
    let call = spell(&processor, "<tool_call><function=f><parameter=p19999>1</parameter></function></tool_call>");
    assert_eq!(Reply::to(&prompt, &call), Reply::new("", "", &[("f", r#"{"p19999": "1"}"#)]));
}

#[test]
fn the_end_of_a_call_ends_a_value_that_lacks_its_closing_tag() {
    let parameters = json!({"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}});
    let tool = Tool { name: "f".into(), description: None, parameters: Some(parameters), strict: false };
    let asked = unthinking(Conversation { tools: vec![tool], ..ask("Hi") });
    for (family, call, arguments) in [
        ("function-tags", "<function=f>\n<parameter=s>\na\n\n</function>\n", r#"{"s": "a\n"}"#),
        ("function-tags", "<function=f><parameter=n>7</function>", r#"{"n": 7}"#),
        ("function-tags", "<function=f><parameter=s></function>b</function>", r#"{"s": "</function>b"}"#),
        ("glm", "f<arg_key>s</arg_key><arg_value>a", r#"{"s": "a"}"#),
        ("glm", "f<arg_key>n</arg_key><arg_value>7\n", r#"{"n": 7}"#),
    ] {
        let processor = load(family);
        let prompt = processor.chat(&asked, SCOPE).unwrap();
        let tokens = spell(&processor, &format!("<tool_call>{call}</tool_call>").repeat(2));
        assert_eq!(Reply::to(&prompt, &tokens), Reply::new("", "", &[("f", arguments); 2]), "{call}");
        assert_cuts_do_not_matter(&processor, &prompt, &tokens);
    }
}

#[test]
fn a_forced_string_may_quote_the_end_of_a_call() {
    let processor = load("function-tags");
    let asked = unthinking(Conversation { tool_choice: ToolChoice::Required, ..ask_with_tools() });
    let call = "<tool_call>\n<function=weather>\n<parameter=city>\n</function></tool_call>\n</parameter>\n</function>";
    let reply = Reply::to(&processor.chat(&asked, SCOPE).unwrap(), &spell(&processor, call));
    assert_eq!(reply, Reply::new("", "", &[("weather", r#"{"city": "</function></tool_call>"}"#)]));
}

#[test]
fn a_stop_string_matches_only_what_the_client_sees_or_a_whole_tag() {
    let harmony = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>A final word";
    let call = "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nBern\n</parameter>\n</function>";
    for (family, generated, stop, expected, is_found) in [
        ("harmony", harmony, "assistant", Reply::new("Hm.", "A final word", &[]), false),
        ("harmony", harmony, "final", Reply::new("Hm.", "A ", &[]), true),
        ("harmony", harmony, ".A", Reply::new("Hm.", "A final word", &[]), false),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>No.", "thought", Reply::new("Hm.", "No.", &[]), false),
        ("qwen3", "<think>\nHm.\n</think>\n\nI think so", "think", Reply::new("Hm.", "I ", &[]), true),
        ("function-tags", call, "\n", Reply::new("Hm.", "", &[BERN]), false),
        ("function-tags", call, "parameter", Reply::new("Hm.", "", &[BERN]), false),
        ("function-tags", call, "rn", Reply::new("Hm.", "", &[("weather", r#"{"city": "Be"#)]), true),
        ("function-tags", call, "<tool_call>", Reply::new("Hm.", "", &[]), true),
    ] {
        let processor = load(family);
        let prompt = processor.chat(&ask_with_tools(), SCOPE).unwrap();
        let mut reader = prompt.answer.reader(&Stops::new(vec![stop.into()]).unwrap());
        assert_eq!(Reply::read(&mut reader, &spell(&processor, generated), false), expected, "{stop:?}");
        assert_eq!(reader.stop_string(), is_found.then_some(stop));
        assert_eq!(reader.tool_calls(), expected.calls.len(), "{stop:?}");
    }
}

#[test]
fn what_models_write_otherwise_than_their_templates_is_read() {
    let analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let native = r#"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Bern"}<|call|>"#;
    let gemma = r#"<|tool_call>call:weather{city:<|"|>Bern<|"|>}<tool_call|>"#;
    let cases = [
        (
            "function-tags",
            "Hm.</think>Well.\n<function=weather><parameter=city>Bern</parameter></function></tool_call>",
        ),
        (
            "glm",
            "<think>Hm.</think>Well.<tool_call>weather<arg_key>city</arg_key><arg_value>Bern</arg_value></tool_call>",
        ),
        ("gemma4", &format!("Well.<|channel>thought\nHm.{gemma}<channel|><|tool_response>")),
        ("harmony", &format!("{analysis}<|channel|>commentary<|message|>Well.<|end|><|start|>assistant{native}")),
        (
            "python-calls",
            r#"<think>Hm.</think>Well.<|tool_call_start|> [weather( city = "B\x65rn", )]<|tool_call_end|>"#,
        ),
    ];
    for (family, generated) in cases {
        assert_eq!(read(family, &ask_with_tools(), generated), Reply::new("Hm.", "Well.", &[BERN]), "{family}");
        let single = Conversation { single_tool_call: true, ..ask_with_tools() };
        assert_eq!(read(family, &single, &generated.repeat(2)).calls.len(), 1, "{family}");
    }
}

#[test]
fn prose_about_a_syntax_stays_content() {
    for (family, generated) in [
        ("function-tags", "Write <tool_call> and then <function."),
        ("glm", "Write <tool_call> and a name\n"),
        ("python-calls", "weather(city='Bern')"),
        ("harmony", "Plain text, with no header"),
    ] {
        assert_eq!(read(family, &unthinking(ask_with_tools()), generated), Reply::new("", generated, &[]), "{family}");
    }
}

#[test]
fn reasoning_is_split_in_each_family_s_way_and_renders_as_it_was_written() {
    for (family, generated, reasoning, content) in [
        ("function-tags", "Hm.\n</think>\n\nNo.", "Hm.", "No."),
        ("glm", "\n<think>Hm.</think>\nNo.", "Hm.", "No."),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>No.", "Hm.", "No."),
        ("python-calls", "<think>\nHm.\n</think>\n\nNo.", "\nHm.\n", "\n\nNo."),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm. <|end|><|start|>assistant<|channel|>final<|message|>\nNo.",
            "Hm. ",
            "\nNo.",
        ),
    ] {
        let reply = read(family, &ask("Hi"), generated);
        assert_eq!(reply, Reply::new(reasoning, content, &[]), "{family}");
        let processor = load(family);
        let again = rendered(&processor, &with_reply(&ask("Hi"), &reply));
        assert!(again.starts_with(&(rendered(&processor, &ask("Hi")) + generated)), "{again}");
    }
}

#[test]
fn words_beside_reasoning_and_a_call_are_kept_where_the_template_takes_one_text() {
    let text = rendered(&load("harmony"), &with_reply(&ask_with_tools(), &Reply::new("Hm.", "Well.", &[BERN])));
    assert!(text.contains("analysis<|message|>Hm.\n\nWell.<|end|>"), "{text}");
}

#[test]
fn a_json_answer_may_follow_each_family_s_reasoning() {
    let schema = json!({"const": {"a": "<|end|><channel|>"}});
    let conversation = Conversation { response_format: ResponseFormat::JsonSchema(schema.clone()), ..ask("Hi") };
    for (family, opening) in [
        ("function-tags", "Hm.\n</think>\n\n"),
        ("glm", "\n<think>Hm.</think>\n"),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>"),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|>"),
    ] {
        let processor = load(family);
        let prompt = processor.chat(&conversation, SCOPE).unwrap();
        let reply = babble(&processor, &prompt, opening, &mut StdRng::seed_from_u64(12));
        assert_eq!(reply.reasoning, "Hm.", "{family}");
        assert_eq!(reply.content.parse::<Value>().unwrap(), schema["const"], "{family}");
    }
}

#[test]
fn a_forced_call_after_closed_reasoning_has_the_template_s_white_space() {
    let processor = load("glm");
    let asked = unthinking(Conversation { tool_choice: ToolChoice::Named("time".into()), ..ask_with_tools() });
    let prompt = processor.chat(&asked, SCOPE).unwrap();
    let reply = babble(&processor, &prompt, "\n<tool_call>", &mut StdRng::seed_from_u64(13));
    assert_eq!(reply, Reply::new("", "", &[("time", "{}")]));
}

#[test]
fn a_forced_call_follows_a_message_that_the_client_began() {
    let tool_choice = ToolChoice::Named("time".into());
    let mut asked = Conversation { tool_choice, ending: Ending::ContinueFinal, ..ask_with_tools() };
    asked.messages.push(Message::text(Role::Assistant, "Let me"));
    for family in FAMILIES {
        let processor = load(family);
        let reply = babble(&processor, &processor.chat(&asked, SCOPE).unwrap(), "", &mut StdRng::seed_from_u64(15));
        assert_eq!(reply, Reply::new("", "", &[("time", "{}")]), "{family}");
    }
}

#[test]
fn a_quote_that_the_model_spells_out_does_not_end_a_string() {
    let processor = load("gemma4");
    let mut single_bytes = vocabulary(&processor);
    single_bytes.retain(|(_, bytes)| bytes.len() == 1);
    let tokens = [
        spell(&processor, r#"<|tool_call>call:weather{city:<|"|>"#),
        spell_at_random(&single_bytes, br#"a<|"|>}"#, &mut StdRng::seed_from_u64(14)),
        spell(&processor, r#"<|"|>}<tool_call|>"#),
    ];
    let reply = Reply::to(&processor.chat(&ask_with_tools(), SCOPE).unwrap(), &tokens.concat());
    assert_eq!(reply, Reply::new("", "", &[("weather", r#"{"city": "a<|\"|>}"}"#)]));
}

#[test]
fn a_control_token_is_a_stop_string_only_as_a_whole() {
    let processor = load("harmony");
    let prompt = processor.chat(&ask("Hi"), SCOPE).unwrap();
    let tokens = spell(&processor, "<|channel|>final<|message|>a|b<|end|><|channel|>final<|message|>c");
    for (stop, content) in [("|", "a"), ("<|end|>", "a|b")] {
        let mut reader = prompt.answer.reader(&Stops::new(vec![stop.into()]).unwrap());
        assert_eq!(Reply::read(&mut reader, &tokens, false).content, content);
        assert_eq!(reader.stop_string(), Some(stop));
    }
}

/// A parser that went over what it holds again for each token would not finish.
#[test]
fn a_long_string_is_passed_on_while_it_comes() {
    const REPEATS: usize = 20_000;
    for (family, opening, unit) in [
        ("function-tags", "<tool_call>\n<function=weather>\n<parameter=city>\n", "\n</parameter>  "),
        ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_value>", "</arg_ "),
        ("gemma4", r#"<|tool_call>call:weather{city:<|"|>"#, "<|}"),
        ("python-calls", "<|tool_call_start|>[weather(city='", "\\'),"),
    ] {
        let processor = load(family);
        let prompt = processor.chat(&unthinking(ask_with_tools()), SCOPE).unwrap();
        let mut reader = prompt.answer.reader(&Stops::default());
        let tokens = [spell(&processor, opening), spell(&processor, unit).repeat(REPEATS)].concat();
        let events = tokens.into_iter().flat_map(|token| reader.push(token));
        let pieces = events.filter(|event| matches!(event, Event::Arguments { .. })).count();
        assert!(pieces >= REPEATS - 10, "{family}: {pieces}");
    }
}
