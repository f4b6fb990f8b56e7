//! `/v1/responses` with a real model. Its format has tests of its own, in `daemon/api`.

use kvlodge_tests::merged;
use serde_json::{Value, json};

use crate::shared::{DAEMON, guest};
use crate::{CHAT, RESPONSES, prompt_tokens, reuse};

#[test]
fn a_conversation_hits_the_same_blocks_as_through_chat() {
    let function = json!({"name": "f", "description": "Finds.", "parameters": {"type": "object"}});
    let chat = json!({
        "max_tokens": 1,
        "tools": [{"type": "function", "function": function}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Go"},
            {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "c1", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "c1", "content": "found"},
        ],
    });
    let body = json!({
        "max_output_tokens": 1,
        "tools": [{"type": "web_search"}, merged(function, json!({"type": "function"}))],
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go"}]},
            {"role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c1", "output": "found"},
        ],
        "store": false,
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"thread": "1"},
    });
    let client = guest("responding");
    let tokens = prompt_tokens(&client.post(CHAT, chat).ok());
    let response = client.post(RESPONSES, &body).ok();
    assert_eq!(response["usage"]["input_tokens"], tokens);
    assert_eq!(reuse(&response), (tokens - 1, "none"));
    assert_eq!(reuse(&client.post(RESPONSES, merged(body, json!({"cache_salt": "apart"}))).ok()), (0, "new"));
    assert!(DAEMON.metric("kvlodge_requests_total", &[("route", RESPONSES), ("code", "200")]) >= 2.0);
}

#[test]
fn a_stream_ends_in_the_unstreamed_answer_with_the_scores_of_its_text() {
    let client = guest("responding-twice");
    let body = json!({
        "instructions": "Answer in one sentence.",
        "input": "What is the capital of France?",
        "temperature": 0,
        "top_logprobs": 2,
    });
    let whole = client.post(RESPONSES, &body).ok();
    let part = &whole["output"][0]["content"][0];
    assert_eq!(part["text"], "The capital of France is Paris.");
    let tokens = part["logprobs"].as_array().unwrap().iter().map(|scored| scored["token"].as_str().unwrap());
    assert_eq!(part["text"], String::from_iter(tokens));

    let last = client.stream(RESPONSES, body).last().unwrap();
    assert_eq!(last["type"], "response.completed");
    assert_eq!(last["response"]["output"][0]["content"][0], *part);
    assert_eq!(last["response"]["usage"]["total_tokens"], whole["usage"]["total_tokens"]);
}

#[test]
fn a_function_in_a_namespace_is_called_and_its_call_is_reused() {
    let client = guest("responding-with-tools");
    let schema = json!({"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": false});
    let function = json!({"type": "function", "name": "set", "parameters": schema});
    let question = json!({"role": "user", "content": "Light on."});
    let body = json!({
        "input": [question],
        "tools": [{"type": "namespace", "name": "lights", "description": "The lights.", "tools": [function]}],
        "tool_choice": "required",
        "temperature": 0,
    });
    let first = client.post(RESPONSES, &body).ok();
    let call = &first["output"][0];
    assert_eq!([&call["type"], &call["namespace"], &call["name"]], ["function_call", "lights", "set"]);
    assert!(call["arguments"].as_str().unwrap().parse::<Value>().unwrap()["on"].is_boolean());

    let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "Done."});
    let second = merged(body, json!({"input": [question, call, result], "max_output_tokens": 1}));
    let second = client.post(RESPONSES, second).ok();
    assert_eq!(second["status"], "incomplete");
    assert!(reuse(&second).0 > first["usage"]["input_tokens"].as_u64().unwrap(), "{second}");
}
