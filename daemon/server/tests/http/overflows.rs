//! The words by which LiteLLM, LangChain and Claude Code know that a request does not fit.

use kvlodge_tests::{Client, Daemon, Manifests, completion, merged, prompt, write_small_model};
use serde_json::{Value, json};

use crate::shared::{DAEMON, guest};
use crate::{CHAT, COMPLETIONS, MESSAGES, PROGRAM, chat};

#[track_caller]
fn refusal(client: &Client, route: &str, body: &Value) -> String {
    let error = client.post(route, body).refused(400, "exceeds the context window")["error"].take();
    assert!(route.starts_with(MESSAGES) || error["code"] == "context_length_exceeded", "{error}");
    error["message"].as_str().unwrap().to_owned()
}

#[test]
fn every_route_words_an_overflow_as_clients_expect() {
    let client = guest("overflowing");
    let asking = |words: usize, max_tokens: u32| {
        let body = merged(chat("A", &" word".repeat(words)), json!({"max_tokens": max_tokens}));
        let tokens = client.post("/tokenize", &body).ok();
        (merged(body, json!({"prompt": tokens["tokens"]})), tokens["count"].clone())
    };
    let (long, long_tokens) = asking(700, 32_000);
    let (short, short_tokens) = asking(1, 32_000);
    let (grown, grown_tokens) = asking(600, 100);
    let huge = merged(chat("A", &" word".repeat(9000)), json!({"prompt": " word".repeat(9000)}));
    for (body, start) in [
        (&long, format!("prompt is too long: {long_tokens} tokens > 640 maximum")),
        (&short, format!("input length and `max_tokens` exceed context limit: {short_tokens} + 32000 > 640. ")),
        (
            &grown,
            format!(
                "input length and `max_tokens` exceed context limit: {grown_tokens} + 100 > 640, so the prompt is too long"
            ),
        ),
        (&huge, "prompt is too long: 1664 tokens > 640 maximum".to_owned()),
    ] {
        for route in [CHAT, COMPLETIONS, MESSAGES] {
            for stream in [false, true] {
                let message = refusal(&client, route, &merged(body.clone(), json!({"stream": stream})));
                assert!(message.starts_with(&start), "{route}: {message}");
            }
        }
    }
    let tokens = json!({"tokens": prompt(1, 641)});
    for (route, body) in [("/tokenize", &huge), ("/v1/messages/count_tokens", &huge), ("/detokenize", &tokens)] {
        let message = refusal(&client, route, body);
        assert!(message.starts_with("prompt is too long: ") && message.contains("`limit`"), "{route}: {message}");
    }
}

#[test]
fn an_overflow_names_its_bound() {
    let bound = |client: Client| {
        let message = refusal(&client, COMPLETIONS, &completion(&prompt(1, 1100)));
        message.split_once("for this tenant is ").unwrap().1.to_owned()
    };
    assert_eq!(bound(DAEMON.tenant("wordy")), "1024 tokens, set by the model's `maxContext` (or --max-context)");
    assert_eq!(bound(DAEMON.tenant("small")), "48 tokens, set by its memory `limit`");

    let model = tempfile::tempdir().unwrap();
    write_small_model(model.path());
    let tenants = json!({"kept": {"memory": {"guaranteed": "50%"}}, "other": {}});
    let daemon = Daemon::start(PROGRAM, &Manifests::of_model(model.path(), 8, tenants));
    assert!(bound(daemon.tenant("kept")).starts_with("128 tokens, set by the pool"));
    assert!(bound(daemon.tenant("other")).starts_with("64 tokens, set by the pool"));
}
