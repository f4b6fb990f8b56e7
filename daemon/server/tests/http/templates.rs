//! A model whose template is particular, as published ones are.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use kvlodge_tests::{Client, Daemon, Manifests, eventually, merged, write_small_model};
use serde_json::{Value, json};

use crate::shared::SUPPORT;
use crate::{CHAT, MESSAGES, PROGRAM, chat, prompt_tokens, reuse};

/// Only [`SUPPORT`] gets the date, and a day lasts four seconds.
const TEMPLATE: &str = r"
{%- for message in messages %}
    {{- raise_exception('a system message must be first') if message.role == 'system' and not loop.first }}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if 'support' in message.content %}Day {{ (strftime_now('%s') | int) // 4 }}. {% endif %}
    {{- message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {{- '<think></think>' if enable_thinking is defined and enable_thinking is false }}
{%- endif %}";
const IM_END: &str = "2";

/// No file of its model names `<|im_end|>` as an end token.
static DAEMON: LazyLock<Daemon> = LazyLock::new(|| {
    let model = Path::new(env!("CARGO_TARGET_TMPDIR")).join("particular-template");
    write_small_model(&model);
    fs::write(model.join("chat_template.jinja"), TEMPLATE).unwrap();
    for (file, fields) in
        [("config.json", json!({"eos_token_id": 0})), ("tokenizer_config.json", json!({"eos_token": "<|endoftext|>"}))]
    {
        let settings = serde_json::from_slice(&fs::read(model.join(file)).unwrap()).unwrap();
        fs::write(model.join(file), merged(settings, fields).to_string()).unwrap();
    }
    let mut manifests = Manifests::of_model(&model, 200, json!({"acme": {}}));
    manifests.policy["sharedPrefixes"] =
        json!([{"name": "support", "messages": [{"role": "system", "content": SUPPORT}]}]);
    Daemon::start(PROGRAM, &manifests)
});

fn client() -> Client {
    DAEMON.tenant("acme")
}

#[test]
fn an_answer_ends_at_the_template_s_end_of_turn() {
    let body = merged(chat("A", "B"), json!({"max_tokens": 5, "logit_bias": {IM_END: 100}}));
    let answer = client().post(CHAT, &body).ok();
    assert_eq!(answer["choices"][0]["finish_reason"], "stop");
    assert_eq!(answer["usage"]["completion_tokens"], 1);
    assert_eq!(client().post(MESSAGES, body).ok()["stop_reason"], "end_turn");
}

#[test]
fn a_shared_prefix_follows_the_date() {
    let prefix = || {
        let body = json!({"messages": [{"role": "system", "content": SUPPORT}], "add_generation_prompt": false});
        client().post("/tokenize", body).ok()
    };
    let first = prefix();
    let later = eventually("the date to change", || Some(prefix()).filter(|now| *now != first));
    let mut salts = 0..;
    eventually("the prefix to match again", || {
        // With a new salt, nothing but the shared prefix can match.
        let salted = merged(chat(SUPPORT, "Hi"), json!({"cache_salt": salts.next()?.to_string()}));
        (Some(reuse(&client().post(CHAT, salted).ok()).0) >= later["count"].as_u64()).then_some(())
    });
}

#[test]
fn a_message_thinks_only_when_it_is_asked_to() {
    let tokens = |route, more| prompt_tokens(&client().post(route, merged(chat("A", "B"), more)).ok());
    let thinking = tokens(CHAT, json!({}));
    let not_thinking = tokens(CHAT, json!({"reasoning_effort": "none"}));
    assert_ne!(thinking, not_thinking);
    assert_eq!(tokens(MESSAGES, json!({})), not_thinking);
    assert_eq!(tokens(MESSAGES, json!({"thinking": {"type": "disabled"}})), not_thinking);
    assert_eq!(tokens(MESSAGES, json!({"thinking": {"type": "adaptive"}})), thinking);
    assert_eq!(tokens(MESSAGES, json!({"chat_template_kwargs": {"enable_thinking": true}})), thinking);
}

/// Asks through both APIs, and checks that the second request found the whole prompt of the first.
#[track_caller]
fn assert_same_prompt(anthropic: Value, openai: Value) -> Value {
    let body = |messages| json!({"messages": messages, "max_tokens": 1, "reasoning_effort": "none"});
    let first = client().post(MESSAGES, body(anthropic)).ok();
    let second = client().post(CHAT, body(openai)).ok();
    assert_eq!(prompt_tokens(&second), prompt_tokens(&first));
    assert_eq!(reuse(&second), (prompt_tokens(&first) - 1, "none"));
    first
}

#[test]
fn a_system_turn_after_a_result_is_served_and_the_earlier_turns_hit() {
    let question = json!({"role": "user", "content": "Open the log."});
    let reminder = json!({"role": "system", "content": "Be brief."});
    let call = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "open", "input": {}}]});
    let result = json!({"type": "tool_result", "tool_use_id": "1", "content": "It is empty."});
    let earlier = client().post(MESSAGES, json!({"messages": [question, call], "max_tokens": 1})).ok();

    let openai = json!([
        question,
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "open", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "It is empty."},
        reminder,
    ]);
    let as_turn = json!([question, call, {"role": "user", "content": [result]}, reminder]);
    assert!(reuse(&assert_same_prompt(as_turn, openai.clone())).0 >= prompt_tokens(&earlier));
    let block = json!({"type": "mid_conv_system", "content": [{"type": "text", "text": "Be brief."}]});
    assert_same_prompt(json!([question, call, {"role": "user", "content": [result, block]}]), openai);
}

#[test]
fn system_blocks_and_tool_references_are_read_in_order() {
    let text = |text: &str| json!({"type": "text", "text": text});
    let said = |role: &str, content: Value| json!({"role": role, "content": content});
    let system = json!({"type": "mid_conv_system", "content": [text("Be brief.")]});
    assert_same_prompt(
        json!([said("user", json!([text("One"), system, text("Two")]))]),
        json!([said("user", json!("One\n\nBe brief.\n\nTwo"))]),
    );
    let reference = json!({"type": "tool_reference", "tool_name": "open"});
    assert_same_prompt(
        json!([said("user", json!([{"type": "tool_result", "tool_use_id": "1", "content": [reference]}]))]),
        json!([said("tool", json!("The tool `open` is available."))]),
    );
}

#[test]
fn a_forced_call_in_tags_has_typed_arguments_and_comes_back_alike_through_both_apis() {
    let model = Path::new(env!("CARGO_TARGET_TMPDIR")).join("function-tags");
    write_small_model(&model);
    fs::write(model.join("chat_template.jinja"), include_str!("../../../text/tests/fixtures/function-tags.jinja"))
        .unwrap();
    let daemon = Daemon::start(PROGRAM, &Manifests::of_model(&model, 200, json!({"acme": {}})));
    let post = |route, body: &Value, more| daemon.tenant("acme").post(route, merged(body.clone(), more)).ok();

    let schema = json!({"properties": {"code": {"const": "7"}, "times": {"const": 7}}, "required": ["code", "times"]});
    let question = json!({"role": "user", "content": "Ring."});
    let common = json!({"messages": [question], "max_tokens": 150, "temperature": 0, "reasoning_effort": "none"});
    let openai = merged(common.clone(), json!({"tools": [{"function": {"name": "ring", "parameters": schema}}]}));
    let anthropic = merged(common, json!({"tools": [{"name": "ring", "input_schema": schema}]}));
    let chat = post(CHAT, &openai, json!({"tool_choice": {"function": {"name": "ring"}}}));
    let called = &chat["choices"][0]["message"];
    assert_eq!(called["tool_calls"][0]["function"]["arguments"], r#"{"code": "7", "times": 7}"#);
    let message = post(MESSAGES, &anthropic, json!({"tool_choice": {"type": "tool", "name": "ring"}}));
    assert_eq!(message["content"][0]["input"], json!({"code": "7", "times": 7}));

    let result = json!({"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "Rung."});
    let first = post(CHAT, &openai, json!({"messages": [question, called, result], "max_tokens": 1}));
    // This tokenizer joins the two line ends that end the prompt only while nothing follows them.
    assert!(reuse(&first).0 >= prompt_tokens(&chat) - 1);
    let result = json!({"type": "tool_result", "tool_use_id": message["content"][0]["id"], "content": "Rung."});
    let turns =
        json!([question, {"role": "assistant", "content": message["content"]}, {"role": "user", "content": [result]}]);
    let second = post(MESSAGES, &anthropic, json!({"messages": turns, "max_tokens": 1}));
    assert_eq!(reuse(&second), (prompt_tokens(&first) - 1, "none"));
}
