use std::convert::Infallible;
use std::sync::{Arc, mpsc};

use axum::response::{IntoResponse, Response, Sse, sse};
use kvlodge_api::responses::{self, Identity, Keep};
use kvlodge_api::{ApiError, Dialect, Ending, Format, Output, Scored, Spelling, Usage};
use kvlodge_backend::{Score, Token};
use kvlodge_cache::MissReason;
use kvlodge_engine::Sampling;
use kvlodge_text::{Decoded, Event};
use serde_json::{Value, json};

use crate::{read, tools, with_fields};

/// What the model writes, a token at a time.
const TOKENS: [&str; 13] =
    ["<think>", "H", "m", "</think>", "I", "<", "3", "<spawn>", "{", "}", "<patch>", r#"{"input": "+a"}"#, "<end>"];

struct Script;

impl Spelling for Script {
    fn bytes(&self, token: Token) -> &[u8] {
        TOKENS[token as usize].as_bytes()
    }

    fn decode(&self, _: &[Token]) -> Decoded {
        unreachable!("a response echoes no prompt")
    }
}

pub fn spelling() -> Arc<dyn Spelling> {
    Arc::new(Script)
}

fn output(token: usize) -> Output {
    let text = TOKENS[token].to_owned();
    let event = match TOKENS[token] {
        "<think>" | "</think>" | "<" | "<end>" => None,
        "H" | "m" => Some(Event::Reasoning(text)),
        "I" => Some(Event::Content(text)),
        "3" => Some(Event::Content("<3".into())),
        "<spawn>" => Some(Event::ToolCall { index: 0, name: "agents__spawn".into() }),
        "<patch>" => Some(Event::ToolCall { index: 1, name: "patch".into() }),
        "{" | "}" => Some(Event::Arguments { index: 0, text }),
        _ => Some(Event::Arguments { index: 1, text }),
    };
    let scored = Scored { token: token as Token, score: Score { logprob: -1.0, top: Vec::new() }, offset: 0 };
    Output { events: Vec::from_iter(event), scores: vec![scored], ..Output::default() }
}

fn usage(generated_tokens: usize) -> Usage {
    Usage { prompt_tokens: 20, cached_tokens: 7, generated_tokens, miss_reason: MissReason::New, miss_at: None }
}

fn outputs(tokens: usize, ending: Ending) -> impl Iterator<Item = (Output, Usage)> {
    let end = Output { ending: Some(ending), ..Output::default() };
    (0..tokens).map(|token| (output(token), usage(token + 1))).chain([(end, usage(tokens))])
}

fn format(stream: bool, keep: Option<Keep>) -> Box<dyn Format> {
    let include = ["message.output_text.logprobs"];
    let body = json!({"input": "Go", "tools": tools(), "include": include, "temperature": 0.7, "stream": stream});
    with_fields(&body, |fields| {
        let options = responses::options(fields, &Sampling::default()).unwrap();
        let identity = Identity { id: "resp_a_b".into(), model: "smol".into(), keep };
        responses::format(fields, &read(fields).unwrap(), &options, identity, spelling()).unwrap()
    })
}

fn text(response: Response) -> String {
    let bytes = futures::executor::block_on(axum::body::to_bytes(response.into_body(), usize::MAX));
    String::from_utf8(bytes.unwrap().into()).unwrap()
}

fn whole(tokens: usize, ending: Ending, keep: Option<Keep>) -> Value {
    let mut format = format(false, keep);
    let mut choice = Output::default();
    outputs(tokens, ending).for_each(|(output, usage)| format.collect(&mut choice, output, usage));
    text(format.whole(vec![choice], usage(tokens))).parse().unwrap()
}

fn streamed(tokens: usize, ending: Ending) -> Vec<Value> {
    let mut format = format(true, None);
    let mut events = Vec::from_iter(outputs(tokens, ending).flat_map(|(output, usage)| format.events(output, usage)));
    events.extend(format.last_events(usage(tokens)));
    received(events)
}

/// Checks each event's name and number.
fn received(events: Vec<sse::Event>) -> Vec<Value> {
    let stream = text(Sse::new(futures::stream::iter(events.into_iter().map(Ok::<_, Infallible>))).into_response());
    let read = |(number, event): (usize, &str)| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let data: Value = data.parse().unwrap();
        assert_eq!(data["type"], name);
        assert_eq!(data["sequence_number"], number);
        data
    };
    stream.split_terminator("\n\n").enumerate().map(read).collect()
}

fn kind(event: &Value) -> &str {
    event["type"].as_str().unwrap().trim_start_matches("response.")
}

/// Builds the output from the deltas alone, and checks each event that closes something against it.
fn sum(events: &[Value]) -> Value {
    let mut items: Vec<Value> = Vec::new();
    for event in events.iter().filter(|event| event.get("output_index").is_some()) {
        if kind(event) == "output_item.added" {
            items.push(event["item"].clone());
        }
        assert_eq!(event["output_index"], items.len() - 1);
        let item = items.last_mut().unwrap();
        assert_eq!(*event.get("item_id").unwrap_or(&event["item"]["id"]), item["id"]);
        let (subject, step) = kind(event).split_once('.').unwrap();
        let (path, field) = match subject {
            "output_item" => ("", "item"),
            "content_part" => ("/content/0", "part"),
            "function_call_arguments" => ("/arguments", "arguments"),
            "custom_tool_call_input" => ("/input", "input"),
            _ => ("/content/0/text", "text"),
        };
        match (subject, step) {
            ("content_part", "added") => item["content"].as_array_mut().unwrap().push(event["part"].clone()),
            ("output_item", "done") => item["status"] = event["item"]["status"].clone(),
            (_, "delta") => {
                let Some(Value::String(text)) = item.pointer_mut(path) else { panic!("{event} adds to no text") };
                *text += event["delta"].as_str().unwrap();
                if let Some(Value::Array(logprobs)) = item.pointer_mut("/content/0/logprobs") {
                    logprobs.extend_from_slice(event["logprobs"].as_array().unwrap());
                }
            }
            _ => {}
        }
        if step == "done" {
            assert_eq!(item.pointer(path), event.get(field));
        }
    }
    assert!(items.iter().all(|item| item["status"] != "in_progress"));
    items.into()
}

/// Without what differs between two runs.
fn steady(mut response: Value) -> Value {
    response["created_at"].take();
    response["completed_at"].take();
    for item in response["output"].as_array_mut().unwrap() {
        item.as_object_mut().unwrap().remove("call_id");
    }
    response
}

#[test]
fn an_answer_has_an_item_for_each_thing_that_the_model_wrote() {
    let response = steady(whole(TOKENS.len(), Ending::ToolCalls, None));
    let logprobs = ["I", "<", "3"]
        .map(|token| json!({"token": token, "logprob": -1.0, "bytes": token.as_bytes(), "top_logprobs": []}));
    let output = json!([
        {"id": "rs_a_b_0", "type": "reasoning", "status": "completed", "summary": [],
         "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"id": "msg_a_b_1", "type": "message", "status": "completed", "role": "assistant",
         "content": [{"type": "output_text", "text": "I<3", "annotations": [], "logprobs": logprobs}]},
        {"id": "fc_a_b_2", "type": "function_call", "status": "completed", "namespace": "agents", "name": "spawn",
         "arguments": "{}"},
        {"id": "ctc_a_b_3", "type": "custom_tool_call", "status": "completed", "name": "patch", "input": "+a"},
    ]);
    assert_eq!(response["output"], output);
    assert_eq!(responses::origin_of_item("ctc_a_b_3"), Some(("resp_a_b".into(), 3)));
    let usage = json!({
        "input_tokens": 20,
        "input_tokens_details": {"cached_tokens": 7, "cache_write_tokens": 0, "cache_miss_reason": "new"},
        "output_tokens": 13,
        "output_tokens_details": {"reasoning_tokens": 3},
        "total_tokens": 33,
    });
    assert_eq!(response["usage"], usage);
    assert_eq!(response["temperature"], 0.7);
    let echoed = response["tools"].as_array().unwrap().iter().map(|tool| &tool["type"]);
    assert_eq!(Vec::from_iter(echoed), ["function", "namespace", "custom"]);
}

#[test]
fn a_stream_adds_up_to_the_unstreamed_answer_wherever_it_ends() {
    for tokens in 0..=TOKENS.len() {
        for status in ["completed", "incomplete"] {
            let ending = || if status == "completed" { Ending::Complete } else { Ending::Length };
            let events = streamed(tokens, ending());
            let last = events.last().unwrap();
            assert_eq!([&events[0], &events[1], last].map(kind), ["created", "in_progress", status]);
            let response = &last["response"];
            assert_eq!(sum(&events), response["output"]);
            assert_eq!(steady(response.clone()), steady(whole(tokens, ending(), None)));

            assert_eq!(response["status"], status);
            assert_eq!(response["incomplete_details"]["reason"] == "max_output_tokens", status == "incomplete");
            match response["output"].as_array().unwrap().last() {
                Some(item) => assert_eq!(item["status"], status),
                None => assert_eq!(status, "incomplete"),
            }
        }
    }
}

#[test]
fn a_kept_answer_reads_back_as_the_turn_that_the_model_wrote() {
    let (sender, kept) = mpsc::channel();
    whole(TOKENS.len(), Ending::ToolCalls, Some(Box::new(move |response| sender.send(response.clone()).unwrap())));
    let kept = kept.try_recv().unwrap();
    assert_eq!(kept["store"], true);
    let earlier = kept["output"].as_array().unwrap();
    let request = with_fields(&json!({}), |fields| responses::read(fields, earlier, &[])).unwrap();
    let [turn] = &request.conversation.messages[..] else { panic!("{:?}", request.conversation) };
    assert_eq!(turn.reasoning.as_deref(), Some("Hm"));
    assert_eq!(format!("{:?}", turn.content), r#"[Text("I<3")]"#);
    let calls = turn.tool_calls.iter().map(|call| [&call.name, &call.arguments]);
    assert_eq!(Vec::from_iter(calls), [["agents__spawn", "{}"], ["patch", r#"{"input":"+a"}"#]]);
}

#[test]
fn a_failed_stream_ends_in_an_error_and_closes_no_call() {
    for (tokens, error, code) in [
        (0, ApiError::bad_request("It broke."), "invalid_prompt"),
        (9, ApiError::internal("It broke."), "server_error"),
    ] {
        let mut format = format(true, Some(Box::new(|_| panic!("a failure was kept"))));
        let mut events = Vec::from_iter((0..tokens).flat_map(|token| format.events(output(token), usage(token + 1))));
        events.extend(format.failure(&error, Dialect::Responses));
        let events = received(events);
        let [first, .., before, error, failed] = &events[..] else { panic!("{events:?}") };
        assert_eq!([first, error, failed].map(kind), ["created", "error", "failed"]);
        assert_eq!(kind(before), if tokens == 0 { "in_progress" } else { "function_call_arguments.delta" });
        assert_eq!([&error["message"], &error["error"]["message"]], ["It broke."; 2]);
        assert_eq!(failed["response"]["status"], "failed");
        assert_eq!(failed["response"]["error"], json!({"code": code, "message": "It broke."}));
    }
}
