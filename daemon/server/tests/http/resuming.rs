//! Where a model with a recurrent state resumes, under Qwen3.5's published template. `.ci/templates` downloads that.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use kvlodge_tests::{Daemon, Manifests, merged, write_small_hybrid_model};
use serde_json::{Value, json};

use crate::{CHAT, COMPLETIONS, PROGRAM, prompt_tokens, reuse};

const SYSTEM: &str = "You answer questions about the weather in the towns along the river, briefly and in plain words.";
/// The token `7`. Digits are never merged, so an answer of them is read back as the same tokens.
const SEVEN: &str = "39";
const ANSWER: &str = "7777";

static DAEMON: LazyLock<Daemon> = LazyLock::new(|| {
    let model = Path::new(env!("CARGO_TARGET_TMPDIR")).join("qwen3.5-template");
    write_small_hybrid_model(&model);
    let published = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/templates/llama.cpp/Qwen3.5-4B.jinja");
    fs::copy(published, model.join("chat_template.jinja")).unwrap();
    Daemon::start(PROGRAM, &Manifests::of_model(&model, 4000, json!({"acme": {}})))
});

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn body(messages: &[Value]) -> Value {
    let tool = json!({"type": "function", "function": {"name": "forecast", "parameters": {"type": "object"}}});
    let messages = [&[message("system", SYSTEM)], messages].concat();
    json!({"model": "smol", "messages": messages, "tools": [tool], "chat_template_kwargs": {"enable_thinking": false}})
}

/// Each test has a salt of its own. The answer must have the bits that it has cold.
fn send(route: &str, body: Value, salt: &str) -> Value {
    let post = |salt: String| DAEMON.tenant("acme").post(route, merged(body.clone(), json!({"cache_salt": salt}))).ok();
    let (answer, cold) = (post(salt.to_owned()), post(rand::random::<u64>().to_string()));
    assert_eq!(reuse(&cold).0, 0);
    assert!(answer["choices"][0]["logprobs"].is_object());
    assert_eq!(answer["choices"], cold["choices"]);
    answer
}

fn ask(messages: &[Value], salt: &str) -> Value {
    let sevens = json!({"max_tokens": ANSWER.len(), "temperature": 0, "logit_bias": {SEVEN: 100}});
    let answer = send(CHAT, merged(body(messages), merged(sevens, json!({"logprobs": true, "top_logprobs": 3}))), salt);
    assert_eq!(answer["choices"][0]["message"]["content"], ANSWER);
    answer
}

/// The tokens before the `turn`th `<|im_start|>`, where the system's is 0.
fn turn_start(messages: &[Value], turn: usize) -> u64 {
    const IM_START: u64 = 1;
    let tokens = DAEMON.tenant("acme").post("/tokenize", body(messages)).ok();
    let starts = (0..).zip(tokens["tokens"].as_array().unwrap()).filter(|(_, token)| **token == IM_START);
    starts.map(|(position, _)| position).nth(turn).unwrap()
}

#[test]
#[ignore = "needs the published template"]
fn the_same_prompt_again_reuses_all_but_its_last_token() {
    let messages = [message("user", "Will it rain?")];
    ask(&messages, "again");
    let again = ask(&messages, "again");
    assert_eq!(reuse(&again), (prompt_tokens(&again) - 1, "none"));
}

#[test]
#[ignore = "needs the published template"]
fn the_next_turn_reuses_the_last_prompt_and_its_answer() {
    // The template keeps an answer as it was written for as long as only tools speak after it.
    let messages = [message("user", "Will it rain?"), message("assistant", ANSWER), message("tool", "No rain.")];
    let first = ask(&messages[..1], "next");
    // An answer's last token is chosen, and never computed.
    assert_eq!(reuse(&ask(&messages, "next")), (prompt_tokens(&first) + ANSWER.len() as u64 - 1, "new"));
}

#[test]
#[ignore = "needs the published template"]
fn a_turn_that_rewrites_the_last_answer_reuses_up_to_that_answers_turn() {
    let messages = [message("user", "Will it rain?"), message("assistant", ANSWER), message("user", "And tomorrow?")];
    ask(&messages[..1], "rewritten");
    assert_eq!(reuse(&ask(&messages, "rewritten")).0, turn_start(&messages, 2));
}

#[test]
#[ignore = "needs the published template"]
fn a_second_conversation_reuses_the_system_prompt_and_the_tools() {
    ask(&[message("user", "Will it rain?")], "second");
    let messages = [message("user", "How warm is it?")];
    assert_eq!(reuse(&ask(&messages, "second")).0, turn_start(&messages, 1));
}

#[test]
#[ignore = "needs the published template"]
fn an_edit_or_a_retry_reuses_up_to_its_turn() {
    let mut messages = Vec::new();
    for question in ["Will it rain?", "And tomorrow?", "What about the wind?", "Is the river high?"] {
        messages.push(message("user", question));
        ask(&messages, "edit");
        messages.push(message("assistant", ANSWER));
    }
    let retried = ask(&messages[..5], "edit");
    assert_eq!(reuse(&retried).0, prompt_tokens(&retried) - 1);
    let edited = [&messages[..2], &[message("user", "Should I take a coat?")]].concat();
    assert_eq!(reuse(&ask(&edited, "edit")).0, turn_start(&edited, 3));
}

#[test]
#[ignore = "needs the published template"]
fn raw_prompts_reuse_most_of_what_they_share_and_the_third_all_of_it() {
    let complete = |first_own: u32| {
        let prompt: Vec<u32> = (100..2100).chain(first_own..first_own + 50).collect();
        let body = json!({"model": "smol", "prompt": prompt, "max_tokens": 2, "temperature": 0, "logprobs": 3});
        send(COMPLETIONS, body, "raw")
    };
    complete(3000);
    let second = complete(4000);
    assert!((1500..2000).contains(&reuse(&second).0) && reuse(&second).1 == "state", "{}", second["usage"]);
    assert_eq!(reuse(&complete(5000)), (2000, "new"));
}
