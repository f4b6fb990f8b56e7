//! vLLM's `structured_outputs` and `min_tokens`.

use std::sync::LazyLock;

use kvlodge_tests::{Client, Daemon, merged};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::flags::{serve, small_model};
use crate::{CHAT, COMPLETIONS, MESSAGES};

/// `<|im_end|>`
const END: u32 = 2;

/// Its model knows nothing, so only a constraint can make it say anything in particular.
static DAEMON: LazyLock<(Daemon, TempDir)> = LazyLock::new(|| {
    let model = small_model();
    (Daemon::spawn(&mut serve(&model, "--kv-memory 4Mi --threads 1")).ready(), model)
});

type Judge<'a> = &'a dyn Fn(&str) -> bool;

fn client() -> Client {
    DAEMON.0.client(&[])
}

/// Every route that generates takes it.
fn request(more: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    merged(json!({"prompt": "Hi", "messages": messages, "max_tokens": 60, "seed": 1}), more)
}

/// Each choice's text and why it ended.
fn choices(route: &str, more: Value) -> Vec<(String, String)> {
    let answer = client().post(route, request(more)).ok();
    let read = |choice: &Value| {
        let text = choice["text"].as_str().or(choice["message"]["content"].as_str()).unwrap();
        (text.to_owned(), choice["finish_reason"].as_str().unwrap().to_owned())
    };
    answer["choices"].as_array().unwrap().iter().map(read).collect()
}

fn token(text: &str) -> u32 {
    let tokens = client().post("/tokenize", json!({"prompt": text})).ok()["tokens"].take();
    serde_json::from_value::<[u32; 1]>(tokens).unwrap()[0]
}

#[test]
fn an_answer_keeps_to_its_choice_pattern_or_schema() {
    let listed = ["a.c", "say \"/\\\"\n", "日本語", "<|im_end|>"];
    let schema = json!({"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": false});
    let is_number = |text: &str| text.len() == 3 && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_object = |text: &str| [r#"{"n": 1}"#, r#"{"n": 2}"#].contains(&text);
    let cases: [(Value, Judge); 7] = [
        (json!({"choice": listed}), &|text| listed.contains(&text)),
        (json!({"choice": ["", "x"]}), &|text| ["", "x"].contains(&text)),
        (json!({"regex": r"^\d{3}/(a|b)\n$"}), &|text| {
            text.split_once('/').is_some_and(|(number, rest)| is_number(number) && ["a\n", "b\n"].contains(&rest))
        }),
        (json!({"regex": r"\d{3}", "grammar": null, "disable_any_whitespace": true}), &is_number),
        (json!({"regex": "x?"}), &|text| ["", "x"].contains(&text)),
        (json!({"json": schema}), &is_object),
        (json!({"json": schema.to_string()}), &is_object),
    ];
    for (structured, is_right) in cases {
        for route in [COMPLETIONS, CHAT] {
            for (text, ending) in choices(route, json!({"structured_outputs": structured, "n": 8})) {
                assert!(is_right(&text) && ending == "stop", "{structured} on {route}: {text:?}, {ending}");
            }
        }
    }
    let object = choices(CHAT, json!({"structured_outputs": {"json_object": true}, "max_tokens": 1}));
    assert!(object[0].0.starts_with('{'), "{object:?}");
}

#[test]
fn a_structure_that_cannot_be_enforced_is_refused_by_name() {
    let nested = "[".repeat(200);
    for (structured, words) in [
        (json!({"grammar": "root ::= \"a\""}), "`structured_outputs.grammar`"),
        (json!({"regex": "a", "whitespace_pattern": " "}), "`structured_outputs.whitespace_pattern`"),
        (json!({"regex": "a", "choice": ["a"]}), "only one of"),
        (json!({"choice": []}), "invalid `choice`: it must have 1 to"),
        (json!({"choice": ["a", 1]}), "`structured_outputs.choice[1]`"),
        (json!({"choice": ["a".repeat(300_000)]}), "256 KiB"),
        (json!({"regex": "(a"}), "invalid `regex`"),
        (json!({"regex": "a\\"}), "invalid `regex`"),
        (json!({"regex": "(?=a)"}), "look-around"),
        (json!({"regex": "(?-u)\\xff"}), "invalid `regex`"),
        (json!({"json": "{"}), "`structured_outputs.json`"),
        (json!({"json": nested}), "128 levels"),
        (json!({"json": 5}), "it must be an object"),
    ] {
        for route in [COMPLETIONS, CHAT] {
            client().post(route, request(json!({"structured_outputs": structured}))).refused(400, words);
        }
    }
    let both = request(json!({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}));
    client().post(CHAT, &both).refused(400, "it cannot go with `response_format`");
    client().post(MESSAGES, &both).refused(400, "`structured_outputs`");
}

#[test]
fn no_token_or_stop_string_ends_an_answer_before_min_tokens() {
    let letter = token("x");
    let comma = token(",");
    // Left alone, it ends at once. Otherwise it repeats the letter, which later steps guess ahead.
    let eager = |end: u32| json!({end.to_string(): 100, letter.to_string(): 50});
    for route in [COMPLETIONS, CHAT] {
        let text = |more: Value| {
            let choices = choices(route, merged(json!({"logit_bias": eager(END), "n": 2}), more));
            assert_eq!(choices[0], choices[1]);
            choices[0].0.clone()
        };
        assert_eq!(text(json!({})), "");
        assert_eq!(text(json!({"min_tokens": 1})), "x");
        assert_eq!(text(json!({"min_tokens": 100, "max_tokens": 4})), "xxxx");
        assert_eq!(text(json!({"min_tokens": 20})), "x".repeat(20));
        assert_eq!(text(json!({"min_tokens": 3, "max_tokens": 5, "ignore_eos": true})), "xxx");
        assert_eq!(text(json!({"min_tokens": 3, "logit_bias": eager(comma), "stop_token_ids": [comma]})), "xxx");

        // The first stop string to end in the fifth token began in the fourth.
        let letters = json!({letter.to_string(): 100});
        assert_eq!(text(json!({"min_tokens": 4, "logit_bias": letters, "stop": ["x", "xx", "xx"]})), "xxx");
        assert_eq!(text(json!({"min_tokens": 4, "max_tokens": 4, "logit_bias": letters, "stop": "xx"})), "xxxx");

        // A constraint goes on while it can, and ends when it must.
        assert_eq!(text(json!({"min_tokens": 3, "structured_outputs": {"regex": "x*"}})), "xxx");
        assert_eq!(text(json!({"min_tokens": 9, "structured_outputs": {"choice": ["x", "xx"]}})), "xx");
        let only_commas = json!({"min_tokens": 9, "structured_outputs": {"regex": ",x"}, "stop_token_ids": [comma]});
        assert_eq!(text(only_commas), "");
    }
}
