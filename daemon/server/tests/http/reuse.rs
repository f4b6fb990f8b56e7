use kvlodge_tests::{completion, eventually, merged, prompt};
use serde_json::{Value, json};

use crate::shared::{DAEMON, INVOCATION, SUPPORT, guest};
use crate::{CHAT, COMPLETIONS, MESSAGES, chat, prompt_tokens, reuse};

#[test]
fn tenants_and_salts_are_apart_on_every_route() {
    for (route, body) in [(COMPLETIONS, completion(&prompt(1, 18))), (CHAT, chat("A", "B")), (MESSAGES, chat("A", "B"))]
    {
        let (first, second) = (guest(&format!("first{route}")), guest(&format!("second{route}")));
        let salted = merged(body.clone(), json!({"cache_salt": "user-1"}));
        for (client, body) in [(&first, &body), (&second, &body), (&first, &salted), (&second, &salted)] {
            assert_eq!(reuse(&client.post(route, body).ok()), (0, "new"), "{route}");
        }
        for body in [&body, &salted] {
            let again = first.post(route, body).ok();
            assert_eq!(reuse(&again), (prompt_tokens(&again) - 1, "none"), "{route}");
        }
    }
}

#[test]
fn one_conversation_hits_the_same_blocks_through_either_api() {
    let schema = json!({"type": "object", "properties": {"a": {"type": "string"}}});
    let openai = json!({
        "max_tokens": 1,
        "tools": [{"type": "function", "function": {"name": "f", "description": "Finds.", "parameters": schema}}],
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Go"}]},
            {"role": "assistant", "content": null, "tool_calls": [
                {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{ \"a\": \"b\" }"}},
            ]},
            {"role": "tool", "tool_call_id": "c1", "content": "found"},
            {"role": "user", "content": "And?"},
        ],
    });
    let anthropic = json!({
        "max_tokens": 1,
        "tools": [{"name": "f", "description": "Finds.", "input_schema": schema}],
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1234;"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [
            {"role": "user", "content": "Go"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "f", "input": {"a": "b"}}]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "found"}]},
                {"type": "text", "text": "And?"},
            ]},
        ],
    });
    let client = guest("both-apis");
    let tokens = prompt_tokens(&client.post(CHAT, &openai).ok());
    let again = client.post(MESSAGES, &anthropic).ok();
    assert_eq!((reuse(&again), &again["usage"]["input_tokens"]), ((tokens - 1, "none"), &json!(1)));
    assert_eq!(client.post("/v1/messages/count_tokens", &anthropic).ok()["input_tokens"], tokens);
    assert_eq!(client.post("/tokenize", &openai).ok()["count"], tokens);
}

#[test]
fn a_system_prompt_hits_and_a_conversation_reuses_its_turns_and_replies() {
    let client = guest("conversing");
    let mut body = merged(chat("You are terse.", "Name a colour."), json!({"max_tokens": 5}));
    let first = client.post(CHAT, &body).ok();

    let opening =
        client.post("/tokenize", json!({"prompt": "<|im_start|>system\nYou are terse.<|im_end|>\n<|im_start|>user\n"}));
    let other = client.post(CHAT, chat("You are terse.", "Why?")).ok();
    assert_eq!(reuse(&other), (opening.ok()["count"].as_u64().unwrap(), "new"));

    let turns = [first["choices"][0]["message"].clone(), json!({"role": "user", "content": "Another."})];
    body["messages"].as_array_mut().unwrap().extend(turns);
    body["max_tokens"] = 1.into();
    // The last generated token was never fed to the model.
    assert_eq!(reuse(&client.post(CHAT, &body).ok()).0, first["usage"]["total_tokens"].as_u64().unwrap() - 1);
}

#[test]
fn a_document_hits_only_after_the_same_beginning() {
    let (client, document) = (guest("documents"), prompt(2, 100));
    let ask = |beginning, question| {
        client.complete(&[prompt(beginning, 3), document.clone(), prompt(question, 2)].concat(), json!({}))
    };
    assert_eq!(reuse(&ask(3, 5)), (0, "new"));
    assert_eq!(reuse(&ask(3, 6)), (103, "new"));
    assert_eq!(reuse(&ask(4, 5)), (0, "prefix_changed"));
}

#[test]
fn an_expired_or_scored_prompt_says_so() {
    let (client, tokens) = (DAEMON.tenant("brief"), prompt(7, 20));
    client.complete(&tokens, json!({}));
    eventually("the blocks to expire", || {
        (DAEMON.metric("kvlodge_cache_bytes", &[("tenant", "brief")]) == 0.0).then_some(())
    });
    assert_eq!(reuse(&client.complete(&tokens, json!({}))), (0, "expired"));
    assert!(DAEMON.metric("kvlodge_evicted_blocks_total", &[("tenant", "brief"), ("reason", "expired")]) >= 2.0);

    let (client, scoring) = (guest("scoring"), json!({"echo": true, "logprobs": 1, "max_tokens": 0}));
    let (cold, warm) = (client.complete(&tokens, scoring.clone()), client.complete(&tokens, scoring));
    assert_eq!((reuse(&cold), reuse(&warm)), ((0, "new"), (0, "scored")));
    assert_eq!(cold["choices"], warm["choices"]);
    let scores = cold["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
    assert!(scores.len() == 20 && scores[0].is_null() && scores[1..].iter().all(Value::is_f64), "{scores:?}");
}

#[test]
fn an_adapter_misses_the_base_model_and_other_adapters_unless_it_is_activated_later() {
    let (client, tokens) = (DAEMON.tenant("tuned"), prompt(8, 20));
    let ask = |model, tokens: &[u32], salt| {
        client.complete(tokens, json!({"model": model, "logprobs": 0, "cache_salt": salt}))
    };
    let [base, legal, medical, again] = ["smol", "legal", "medical", "legal"].map(|model| ask(model, &tokens, "a"));
    assert_eq!(
        [&base, &legal, &medical, &again].map(reuse),
        [(0, "new"), (0, "adapter"), (0, "adapter"), (19, "none")]
    );
    assert!(!legal.to_string().contains("cache_miss_at"), "{legal}");
    assert_eq!((&legal["model"], &legal["choices"]), (&json!("legal"), &again["choices"]));
    assert!(base["choices"] != legal["choices"] && legal["choices"] != medical["choices"]);

    let invoked = [&tokens[..], &INVOCATION, &[500]].concat();
    let (warm, cold) = (ask("activated", &invoked, "a"), ask("activated", &invoked, "b"));
    assert_eq!((reuse(&warm).0, reuse(&cold).0), (20, 0));
    assert_eq!(warm["choices"], cold["choices"]);
    let plain = ask("smol", &invoked, "b");
    assert_eq!(reuse(&plain).0, 20);
    assert_ne!(plain["choices"], cold["choices"]);
}

#[test]
fn a_shared_prefix_is_reused_by_its_tenants_alone_and_what_follows_is_private() {
    let body = merged(chat(SUPPORT, "Where is my parcel?"), json!({"logprobs": true}));
    let outsider = guest("outsider");
    let alone = json!({"messages": [body["messages"][0]], "add_generation_prompt": false});
    let shared = outsider.post("/tokenize", alone).ok()["count"].as_u64().unwrap();
    let pinned = (shared.div_ceil(16) * kvlodge_tests::BLOCK_BYTES) as f64;
    eventually("the pin", || (DAEMON.metric("kvlodge_cache_pinned_bytes", &[]) == pinned).then_some(()));

    let cold = outsider.post(CHAT, &body).ok();
    assert_eq!(reuse(&cold), (0, "new"));
    for (tenant, salt) in [("support-a", None), ("support-b", None), ("support-a", Some("user-1"))] {
        let answer = DAEMON.tenant(tenant).post(CHAT, merged(body.clone(), json!({"cache_salt": salt}))).ok();
        assert_eq!((reuse(&answer), &answer["choices"]), ((shared, "new"), &cold["choices"]), "{tenant}");
    }
}

#[test]
fn prompts_that_arrive_together_compute_their_common_beginning_once() {
    let prompts: Vec<_> = (10..13).map(|seed| [prompt(9, 48), prompt(seed, 2)].concat()).collect();
    let answer = guest("burst").complete(&[], json!({"prompt": prompts}));
    assert_eq!((prompt_tokens(&answer), reuse(&answer).0), (150, 96));
}
