use kvlodge_backend::{Constraint, Token, is_allowed};
use kvlodge_text::{Conversation, Processor, Prompt, ResponseFormat, ToolChoice};
use rand::prelude::*;
use serde_json::{Map, Value, json};

use crate::families::{FAMILIES, Reply, SCOPE, SMOLLM, ask, ask_with_tools, load, refusal, spell, vocabulary};

fn allowed(constraint: &mut dyn Constraint, vocabulary: usize) -> Vec<Token> {
    // A model's table is often longer than its vocabulary.
    let table = vocabulary + 40;
    let mask = constraint.mask(table).unwrap();
    assert_eq!(mask.len(), table.div_ceil(32));
    let allowed: Vec<_> = (0..).take(mask.len() * 32).filter(|token| is_allowed(&mask, *token)).collect();
    assert!(allowed.last().is_none_or(|token| (*token as usize) < table));
    allowed
}

/// A model that knows nothing: it writes `opening`, and then any token that is allowed.
pub fn babble(processor: &Processor, prompt: &Prompt, opening: &str, rng: &mut StdRng) -> Reply {
    let mut constraint = prompt.answer.constraint().unwrap();
    let size = vocabulary(processor).len();
    let mut opening = spell(processor, opening).into_iter();
    let mut tokens = Vec::new();
    for _ in 0..20_000 {
        let allowed = allowed(&mut *constraint, size);
        let token = opening.next().unwrap_or_else(|| *allowed.choose(rng).unwrap());
        assert!(allowed.contains(&token));
        tokens.push(token);
        if constraint.accept(token).unwrap() || processor.end_tokens().contains(&token) {
            return Reply::to(prompt, &tokens);
        }
    }
    panic!("no end to {}", processor.decode(&tokens).text);
}

fn with_schema(schema: Value) -> Conversation {
    Conversation { response_format: ResponseFormat::JsonSchema(schema), ..ask("Hi") }
}

fn object(text: &str) -> Map<String, Value> {
    serde_json::from_str(text).unwrap_or_else(|cause| panic!("{cause}: {text}"))
}

#[test]
fn any_model_keeps_to_a_schema() {
    let conversation = with_schema(json!({
        "$defs": {"unit": {"enum": ["°C", "</s>", "<think>"]}},
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 5},
            "degrees": {"type": "integer", "minimum": -9, "maximum": 40},
            "unit": {"$ref": "#/$defs/unit"},
        },
        "required": ["city", "degrees", "unit"],
        "additionalProperties": false,
    }));
    let mut rng = StdRng::seed_from_u64(4);
    let small = FAMILIES.map(load);
    for (processor, rounds) in small.iter().map(|processor| (processor, 10)).chain([(&*SMOLLM, 2)]) {
        let prompt = processor.chat(&conversation, SCOPE).unwrap();
        for _ in 0..rounds {
            let answer = object(&babble(processor, &prompt, "", &mut rng).content);
            assert_eq!(answer.len(), 3);
            assert!(answer["city"].as_str().unwrap().chars().count() <= 5);
            assert!((-9.0..=40.0).contains(&answer["degrees"].as_f64().unwrap()));
            assert!(["°C", "</s>", "<think>"].contains(&answer["unit"].as_str().unwrap()));
        }
    }
}

#[test]
fn choices_keep_their_own_places_however_often_they_are_masked() {
    let (processor, mut rng) = (load("qwen2.5"), StdRng::seed_from_u64(7));
    let conversation = with_schema(json!({"type": "array", "items": {"enum": ["ab", "ac", 7, 78]}, "minItems": 40}));
    let answer = || processor.chat(&conversation, SCOPE).unwrap().answer;
    let (shared, size) = (answer(), vocabulary(&processor).len());
    let mut pairs = [(); 3].map(|()| (shared.constraint().unwrap(), answer().constraint().unwrap()));
    for _ in 0..60 {
        let (choice, alone) = pairs.choose_mut(&mut rng).unwrap();
        let expected = allowed(&mut **alone, size);
        for _ in 0..rng.random_range(0..3) {
            assert_eq!(allowed(&mut **choice, size), expected);
        }
        let token = *expected.choose(&mut rng).unwrap();
        assert_eq!(choice.accept(token), alone.accept(token));
    }
}

#[test]
fn choices_share_their_grammar_s_memory() {
    let (processor, mut rng) = (load("qwen2.5"), StdRng::seed_from_u64(8));
    let words: Vec<_> = (0..2000).map(|_| rng.random::<u32>().to_string()).collect();
    let answer = processor.chat(&with_schema(json!({"enum": words})), SCOPE).unwrap().answer;
    let (quote, mut choices) = (spell(&processor, "\"")[0], Vec::new());
    let taken = allocation_counter::measure(|| {
        choices.extend((0..16).flat_map(|_| answer.constraint()));
        choices.iter_mut().for_each(|choice| assert_eq!(choice.accept(quote), Ok(false)));
    });
    assert!((taken.bytes_max as usize) < answer.grammar_bytes(), "{taken:?}, {}", answer.grammar_bytes());
}

#[test]
fn the_most_properties_that_are_accepted_may_all_be_optional() {
    let properties = Map::from_iter((0..2000).map(|index| (format!("key{index}"), json!({"type": "boolean"}))));
    let schema = json!({"type": "object", "properties": properties, "additionalProperties": false});
    let prompt = SMOLLM.chat(&with_schema(schema), SCOPE).unwrap();
    let reply = babble(&SMOLLM, &prompt, r#"{"key0": true, "key1999": "#, &mut StdRng::seed_from_u64(9));
    assert_eq!(object(&reply.content).len(), 2);
}

#[test]
fn a_json_object_may_follow_reasoning() {
    let processor = load("qwen3");
    let conversation = Conversation { response_format: ResponseFormat::JsonObject, ..ask("Hi") };
    let prompt = processor.chat(&conversation, SCOPE).unwrap();
    let reply = babble(&processor, &prompt, "<think>\nNo JSON.\n</think>\n\n{\"a\": 1", &mut StdRng::seed_from_u64(5));
    assert_eq!(reply.reasoning, "No JSON.");
    assert!(object(&reply.content)["a"].is_number());
}

#[test]
fn a_forced_call_is_a_valid_call_in_each_format() {
    let mut rng = StdRng::seed_from_u64(6);
    for family in FAMILIES {
        let processor = load(family);
        for tool_choice in [ToolChoice::Required, ToolChoice::Named("weather".into())] {
            let is_named = tool_choice != ToolChoice::Required;
            let prompt = processor.chat(&Conversation { tool_choice, ..ask_with_tools() }, SCOPE).unwrap();
            for _ in 0..6 {
                let Reply { content, calls, .. } = babble(&processor, &prompt, "", &mut rng);
                assert_eq!(content, "", "{family}");
                assert!(calls.len() == 1 || (calls.len() > 1 && !is_named), "{family}: {calls:?}");
                for (name, arguments) in calls {
                    let keys: Vec<_> = object(&arguments).into_iter().map(|(key, _)| key).collect();
                    match name.as_str() {
                        "weather" => assert_eq!(keys, ["city"]),
                        _ => assert!(name == "time" && keys.is_empty() && !is_named, "{family}: {name}"),
                    }
                }
            }
        }
    }
}

#[test]
fn a_schema_that_is_invalid_or_too_costly_is_refused_by_cause() {
    let processor = load("qwen2.5");
    let choice = json!({"anyOf": (0..8).map(|key| json!({"required": [key.to_string()]})).collect::<Vec<_>>()});
    let named = |count: usize| Map::from_iter((0..count).map(|name| (name.to_string(), json!({}))));
    let cases = [
        (json!(7), "must be an object"),
        (json!({"type": "strng"}), "strng"),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
        (json!({"$ref": "file:///schema.json"}), "schema.json"),
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "string", "pattern": "("}), "regex"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"enum": (0..100_000).collect::<Vec<_>>()}), "256 KiB"),
        (json!({"allOf": vec![choice; 30]}), "too large"),
        (json!({"$ref": "#"}), "nothing satisfies it"),
        (json!({"oneOf": [{"type": "number"}, {"type": "integer"}]}), "use `anyOf`"),
        (json!({"properties": named(2001)}), "2000 properties"),
        (json!({"required": Vec::from_iter(named(2001).keys())}), "2000 properties"),
        (json!({"properties": named(101), "minProperties": 1}), "100 properties with `minProperties`"),
        (json!({"patternProperties": named(129)}), "128 patterns"),
    ];
    for (schema, cause) in cases {
        let message = refusal(&processor, &with_schema(schema));
        assert!(message.starts_with("invalid JSON schema: ") && message.contains(cause), "{cause}: {message}");
    }
}

#[test]
fn the_deepest_schema_that_fits_overflows_no_stack() {
    const LINKS: usize = 220;
    let link =
        |next: usize| (0..110).fold(json!({"$ref": format!("#/$defs/{next}")}), |items, _| json!({"items": items}));
    let mut links = Map::from_iter((0..LINKS).map(|index| (index.to_string(), link(index + 1))));
    links.insert(LINKS.to_string(), json!({}));
    let conversation = with_schema(json!({"$defs": links, "$ref": "#/$defs/0"}));
    assert!(refusal(&load("qwen2.5"), &conversation).contains("too large"));
}

/// A forced call, where the second tool has this schema for its argument `a`, and `b` is always "yes".
fn forcing(schema: &Value, strict: bool) -> Conversation {
    let mut conversation = Conversation { tool_choice: ToolChoice::Required, ..ask_with_tools() };
    conversation.tools[0].parameters = Some(json!({"properties": {"b": {"type": "string", "pattern": "^yes$"}}}));
    conversation.tools[1].parameters = Some(json!({"properties": {"a": schema}, "required": ["a"]}));
    conversation.tools[1].strict = strict;
    conversation
}

/// Whether a call may begin so.
fn may_call(processor: &Processor, conversation: &Conversation, name: &str, arguments: &str) -> bool {
    let mut constraint = processor.chat(conversation, SCOPE).unwrap().answer.constraint().unwrap();
    let call = format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}");
    spell(processor, &call).into_iter().all(|token| constraint.accept(token).is_ok())
}

#[test]
fn a_pattern_that_cannot_be_enforced_is_passed_over_unless_its_tool_is_strict() {
    let processor = load("qwen2.5");
    let text = |pattern: &str| json!({"type": "string", "pattern": pattern});
    let object =
        |patterns: Value| json!({"type": "object", "patternProperties": patterns, "additionalProperties": false});
    for (schema, value) in [
        (text(r"^(?!\.).+$"), r#""x""#),
        (text(r"^(a)\1$"), r#""aa""#),
        (text(r"\bx\b"), r#""x""#),
        (json!({"type": "array", "items": text("(?<=a)b")}), r#"["ab"]"#),
        (object(json!({"^(?!_)": {}})), r#"{"x": 1}"#),
        (object(json!({"^x": {}, "y$": {}})), r#"{"x": 1}"#),
    ] {
        let lenient = forcing(&schema, false);
        assert!(may_call(&processor, &lenient, "time", &format!(r#"{{"a": {value}}}"#)), "{schema}");
        assert!(!may_call(&processor, &lenient, "time", r#"{"a": 1"#), "{schema}");
        let message = refusal(&processor, &forcing(&schema, true));
        assert!(message.starts_with("invalid JSON schema: in the tool `time`: "), "{message}");
    }
    let mixed = json!({"properties": {"pattern": text("^yes$"), "c": text("(?!a)"), "d": {"const": {"pattern": "("}}}});
    let mixed = forcing(&mixed, false);
    assert!(!may_call(&processor, &mixed, "time", r#"{"a": {"pattern": "no"#));
    assert!(!may_call(&processor, &mixed, "weather", r#"{"b": "no"#));
    assert!(may_call(&processor, &mixed, "time", r#"{"a": {"d": {"pattern": "("}"#));
    assert!(refusal(&processor, &forcing(&text("(?!a)"), true)).contains("look-around"));
    assert!(refusal(&processor, &forcing(&json!({"type": "strng"}), false)).contains("in the tool `time`"));
}

#[test]
fn a_keyword_that_rules_nothing_out_is_accepted() {
    let processor = load("qwen2.5");
    let record =
        |names: Value| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}});
    for names in [json!({"type": "string"}), json!({"type": "string", "description": "A key"}), json!({}), json!(true)]
    {
        let schema = json!({"type": "array", "items": record(names), "uniqueItems": false});
        processor.chat(&with_schema(schema.clone()), SCOPE).unwrap();
        assert!(may_call(&processor, &forcing(&schema, true), "time", r#"{"a": [{"x": 1}]"#));
        assert!(!may_call(&processor, &forcing(&schema, true), "time", r#"{"a": [{"x": true"#));
    }
    assert!(refusal(&processor, &with_schema(record(json!({"maxLength": 1})))).contains("propertyNames"));
}
