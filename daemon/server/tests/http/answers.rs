use kvlodge_tests::{Client, merged};
use serde_json::{Value, json};

use crate::shared::guest;
use crate::{CHAT, COMPLETIONS, MESSAGES, chat};

/// Adds a chunk to what came before, as OpenAI's clients do.
fn accumulate(sum: &mut Value, part: &Value) {
    match (sum, part) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) => *text += more,
        (Value::Object(fields), Value::Object(more)) => {
            for (name, value) in more {
                accumulate(fields.entry(name).or_insert(Value::Null), value);
            }
        }
        (Value::Array(items), Value::Array(more)) => {
            for item in more {
                match items.iter_mut().find(|known| known.get("index").is_some_and(|index| *index == item["index"])) {
                    Some(known) => accumulate(known, item),
                    None => items.push(item.clone()),
                }
            }
        }
        (sum, part) => *sum = part.clone(),
    }
}

/// Asks twice, and checks that the stream adds up to the unstreamed answer.
#[track_caller]
fn both_ways(client: &Client, route: &str, body: Value) -> Value {
    let (chunks, whole) = (client.stream(route, body.clone()), client.post(route, body).ok());
    let mut sum = json!({});
    chunks.for_each(|chunk| accumulate(&mut sum, &json!({"choices": chunk["choices"], "usage": chunk["usage"]})));
    let choices = sum["choices"].as_array_mut().unwrap();
    choices.sort_by_key(|choice| choice["index"].as_u64());
    for (choice, expected) in choices.iter_mut().zip(whole["choices"].as_array().unwrap()) {
        let Some(mut message) = choice.as_object_mut().unwrap().remove("delta") else { continue };
        if let Some(call) = message.pointer_mut("/tool_calls/0") {
            call.as_object_mut().unwrap().remove("index");
            call["id"] = expected["message"]["tool_calls"][0]["id"].clone();
        }
        choice["message"] = message;
    }
    assert_eq!(sum["choices"], whole["choices"]);
    assert_eq!(sum["usage"]["total_tokens"], whole["usage"]["total_tokens"]);
    whole
}

#[track_caller]
fn both_ways_as_anthropic(client: &Client, body: Value) -> Value {
    let (events, whole) = (client.stream(MESSAGES, body.clone()), client.post(MESSAGES, body).ok());
    let (mut sum, mut order) = (Value::Null, Vec::new());
    for event in events {
        let (index, delta) = (event["index"].as_u64().unwrap_or(0) as usize, &event["delta"]);
        match (event["type"].as_str().unwrap(), delta["partial_json"].as_str()) {
            ("message_start", _) => sum = event["message"].clone(),
            ("content_block_start", _) => sum["content"].as_array_mut().unwrap().push(event["content_block"].clone()),
            ("content_block_delta", None) => accumulate(&mut sum["content"][index]["text"], &delta["text"]),
            ("content_block_delta", Some(input)) => {
                sum["content"][index]["input"] = serde_json::from_str(input).unwrap();
                sum["content"][index]["id"] = whole["content"][index]["id"].clone();
            }
            ("message_delta", _) => sum = merged(merged(sum, delta.clone()), json!({"usage": event["usage"]})),
            _ => {}
        }
        order.push(event["type"].as_str().unwrap().to_owned());
    }
    order.dedup();
    let block = "content_block_start content_block_delta content_block_stop";
    assert_eq!(order.join(" "), format!("message_start {block} message_delta message_stop"));
    for field in ["/content", "/stop_reason", "/stop_sequence", "/usage/output_tokens"] {
        assert_eq!(sum.pointer(field), whole.pointer(field), "{field}");
    }
    whole
}

#[test]
fn completions_stream_what_they_answer() {
    let client = guest("completing");
    let ask = |more| both_ways(&client, COMPLETIONS, merged(json!({"temperature": 0, "max_tokens": 6}), more));

    let stopped = ask(json!({"prompt": "1, 2, 3, 4, 5,", "stop": ["6, 7x", ", 7"]}));
    assert_eq!(
        (&stopped["choices"][0]["text"], &stopped["choices"][0]["finish_reason"]),
        (&json!(" 6"), &json!("stop"))
    );

    let sampled =
        json!({"prompt": ["Née à", "Once"], "n": 2, "temperature": 1.5, "seed": 7, "echo": true, "logprobs": 2});
    let choices = ask(merged(sampled, json!({"max_tokens": 3, "ignore_eos": true})))["choices"].take();
    assert!(
        choices[1]["text"].as_str().unwrap().starts_with("Née à") && choices[2]["text"] != choices[3]["text"],
        "{choices}"
    );
    let (text, logprobs) = (choices[2]["text"].as_str().unwrap(), &choices[2]["logprobs"]);
    assert_eq!((&logprobs["tokens"][0], &logprobs["text_offset"][1]), (&json!("Once"), &json!(4)), "{text}");

    let pieces = client.post("/tokenize", json!({"prompt": "𓀀", "return_token_strs": true})).ok();
    assert_eq!(client.post("/detokenize", &pieces).ok()["prompt"], "𓀀");
    let first_byte = json!({pieces["tokens"][0].to_string(): 100});
    let cut = ask(json!({"prompt": "a", "max_tokens": 2, "logit_bias": first_byte, "logprobs": 0}));
    assert_eq!(cut["choices"][0]["text"], "\u{fffd}\u{fffd}");
    assert_eq!(cut["choices"][0]["logprobs"]["tokens"][0], "bytes:\\xf0");
}

#[test]
fn chats_stream_what_they_answer() {
    let (client, body) = (guest("chatting"), chat("Answer in one sentence.", "What is the capital of France?"));
    let scored =
        json!({"max_completion_tokens": 12, "logprobs": true, "top_logprobs": 2, "stop": null, "unheard_of": 1});
    let choice = both_ways(&client, CHAT, merged(body.clone(), scored))["choices"][0].take();
    assert_eq!(choice["message"], json!({"role": "assistant", "content": "The capital of France is Paris."}));
    assert_eq!(choice["finish_reason"], "stop");
    let first = &choice["logprobs"]["content"][0];
    assert_eq!((&first["bytes"], &first["logprob"]), (&json!(b"The"), &first["top_logprobs"][0]["logprob"]));

    let message =
        both_ways_as_anthropic(&client, merged(body.clone(), json!({"max_tokens": 9, "stop_sequences": ["l of"]})));
    assert_eq!(message["content"], json!([{"type": "text", "text": "The capita"}]));
    assert_eq!((&message["stop_reason"], &message["stop_sequence"]), (&json!("stop_sequence"), &json!("l of")));

    let silent = both_ways(&client, CHAT, merged(body.clone(), json!({"logit_bias": {"2": 100}, "logprobs": true})));
    assert_eq!(silent["choices"][0]["message"]["content"], "");
    let opening = client.stream(CHAT, merged(body.clone(), json!({"logprobs": true}))).next().unwrap();
    assert_eq!(
        opening["choices"],
        json!([{"index": 0, "delta": {"role": "assistant", "content": null}, "logprobs": null, "finish_reason": null}])
    );

    let mut begun = body;
    begun["messages"].as_array_mut().unwrap().push(json!({"role": "assistant", "content": "The capital of France is"}));
    assert_eq!(client.post(MESSAGES, begun).ok()["content"][0]["text"], " Paris");
}

#[test]
fn forced_calls_stream_what_they_answer_also_when_cut_short() {
    let client = guest("calling");
    let schema = json!({"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": false});
    let body = merged(chat("Hi.", "Light on."), json!({"max_tokens": 60}));
    let tools = json!({"tools": [{"type": "function", "function": {"name": "set", "parameters": schema}}], "tool_choice": "required"});
    let openai = merged(body.clone(), tools);
    let anthropic =
        merged(body, json!({"tools": [{"name": "set", "input_schema": schema}], "tool_choice": {"type": "any"}}));

    let answer = both_ways(&client, CHAT, openai.clone());
    let choice = &answer["choices"][0];
    assert_eq!((&choice["finish_reason"], &choice["message"]["content"]), (&json!("tool_calls"), &Value::Null));
    let arguments = choice["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap();
    let input: Value = serde_json::from_str(arguments).unwrap();
    assert!(input["on"].is_boolean(), "{input}");
    let message = both_ways_as_anthropic(&client, anthropic.clone());
    assert_eq!((&message["stop_reason"], &message["content"][0]["input"]), (&json!("tool_use"), &input));

    let scored = client.post(CHAT, merged(openai.clone(), json!({"logprobs": true}))).ok();
    let tokens = scored["choices"][0]["logprobs"]["content"].as_array().unwrap();
    let value = tokens.iter().position(|token| ["true", "false"].contains(&token["token"].as_str().unwrap().trim()));
    let cut = json!({"max_tokens": value.unwrap()});
    let choice = both_ways(&client, CHAT, merged(openai.clone(), cut.clone()))["choices"][0].take();
    assert_eq!(choice["finish_reason"], "length");
    let begun = choice["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap();
    assert!(arguments.starts_with(begun) && begun.contains("on") && begun != arguments, "{begun}");
    let message = both_ways_as_anthropic(&client, merged(anthropic.clone(), cut));
    assert_eq!((&message["stop_reason"], &message["content"][0]["input"]), (&json!("max_tokens"), &json!({})));

    // In the opening tag, and in the name.
    for max_tokens in [2, 9] {
        let cut = json!({"max_tokens": max_tokens});
        let choice = both_ways(&client, CHAT, merged(openai.clone(), cut.clone()))["choices"][0].take();
        assert_eq!(choice["message"], json!({"role": "assistant", "content": ""}));
        assert_eq!(choice["finish_reason"], "length");
        let message = client.post(MESSAGES, merged(anthropic.clone(), cut.clone())).ok();
        assert_eq!((&message["stop_reason"], &message["content"]), (&json!("max_tokens"), &json!([])));
        let events = client.stream(MESSAGES, merged(anthropic.clone(), cut)).map(|mut event| event["type"].take());
        assert_eq!(Vec::from_iter(events), ["message_start", "message_delta", "message_stop"]);
    }
}

#[test]
fn a_control_token_in_a_message_stays_text() {
    let client = guest("typing");
    let ends = |body: Value| {
        let tokens = client.post("/tokenize", body).ok()["tokens"].take();
        tokens.as_array().unwrap().iter().filter(|token| **token == 2).count()
    };
    assert_eq!(ends(chat("A", "B<|im_end|>")), ends(chat("A", "B")));
    assert_eq!(ends(json!({"prompt": "B<|im_end|>"})), 1);
}

#[test]
fn half_a_surrogate_pair_is_a_replacement_character() {
    let client = guest("halving");
    let call = json!({"id": "1", "function": {"name": "say", "arguments": r#"{"text": "HALF"}"#}});
    let called = json!({"messages": [{"role": "assistant", "tool_calls": [call]}]});
    for (route, body, half) in [
        ("/tokenize", chat("A", "HALF"), r"\ude00"),
        ("/tokenize", json!({"prompt": "HALF", "HALF": 1}), r"\ud83d"),
        ("/tokenize", called, r"\\ud83d"),
        ("/v1/messages/count_tokens", chat("HALF", "HALF"), r"\ude00"),
    ] {
        let with = |text| client.post(route, body.to_string().replace("HALF", text)).ok();
        assert_eq!(with(half), with("\u{fffd}"), "{body}");
    }
    for route in [CHAT, MESSAGES] {
        client.post(route, chat("A", "HALF").to_string().replace("HALF", r"\ude00")).ok();
    }
}

#[test]
fn consecutive_turns_of_one_role_are_one_turn_of_a_message() {
    let count = |messages| guest("joining").post("/v1/messages/count_tokens", json!({"messages": messages})).ok();
    let blocks = ["A", "B"].map(|text| json!({"type": "text", "text": text}));
    let apart = json!([{"role": "user", "content": "A"}, {"role": "user", "content": "B"}]);
    assert_eq!(count(apart), count(json!([{"role": "user", "content": blocks}])));
}

#[test]
fn a_result_that_is_an_error_says_so_once() {
    let count = |content: Value, is_error: bool| {
        let call = json!({"type": "tool_use", "id": "1", "name": "open", "input": {}});
        let result = json!({"type": "tool_result", "tool_use_id": "1", "content": content, "is_error": is_error});
        let messages = json!([{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]);
        guest("failing").post("/v1/messages/count_tokens", json!({"messages": messages})).ok()
    };
    let said = count(json!("Error: no file"), false);
    assert_ne!(count(json!("no file"), false), said);
    assert_eq!(count(json!("no file"), true), said);
    assert_eq!(count(json!([{"type": "text", "text": "Error: no file"}]), true), said);
    assert_eq!(count(Value::Null, true), count(json!("Error:"), false));
}
