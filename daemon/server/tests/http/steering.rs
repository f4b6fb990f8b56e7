//! What a caller can ask of its cache, and what it is told of a miss.

use std::path::Path;
use std::sync::LazyLock;

use kvlodge_tests::{Client, Daemon, Manifests, eventually, merged, prompt, write_small_model};
use serde_json::{Value, json};

use crate::{CHAT, COMPLETIONS, MESSAGES, PROGRAM, RESPONSES, chat, prompt_tokens, reuse};

/// So large that eviction learns nothing from these tests, and goes by age.
const POOL: u64 = 50_000;

/// Each unlisted tenant may hold 20 blocks.
static DAEMON: LazyLock<Daemon> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("steering");
    write_small_model(&folder);
    let mut manifests = Manifests::of_model(&folder, POOL, json!({"brief": {"ttl": "1s"}, "counted": {}}));
    manifests.policy["trustedHeader"] = json!({"allowUnauthenticated": true});
    let block_bytes = manifests.model["kvCache"]["memory"].as_u64().unwrap() / POOL;
    manifests.policy["unlistedTenants"] = json!({"memory": {"limit": 20 * block_bytes}});
    Daemon::start(PROGRAM, &manifests)
});

fn guest(name: &str) -> Client {
    DAEMON.client(&[("x-tenant-id", name)])
}

/// Common words, each of which is one token.
fn words(seed: usize, count: usize) -> String {
    const WORDS: &str = "red green blue stone river cloud north south bread water house light paper horse field night";
    let words: Vec<_> = WORDS.split(' ').collect();
    let word = |position| words[usize::from(blake3::hash(format!("{seed} {position}").as_bytes()).as_bytes()[0] % 16)];
    (0..count).map(word).collect::<Vec<_>>().join(" ")
}

fn miss_at(answer: &Value) -> Option<(u64, &str)> {
    let usage = &answer["usage"];
    let details = usage.get("prompt_tokens_details").or(usage.get("input_tokens_details")).unwrap_or(usage);
    let miss = details.get("cache_miss_at")?;
    Some((miss["token"].as_u64().unwrap(), miss["part"].as_str().unwrap()))
}

/// Sends `body`, then the same with a text replaced, and names the part at which the reuse ended.
fn part_of_edit(route: &str, body: &Value, text: &str) -> String {
    let client = guest(&format!("editing {text} on {route}"));
    assert_eq!(miss_at(&client.post(route, body).ok()), None);
    let edited: Value = body.to_string().replace(text, "other").parse().unwrap();
    let answer = client.post(route, &edited).ok();
    let (token, part) = miss_at(&answer).unwrap();
    assert_eq!(token, reuse(&answer).0);
    assert_eq!(miss_at(&client.post(route, &edited).ok()), None);
    part.to_owned()
}

#[test]
fn a_miss_names_its_part_in_the_request_s_own_terms() {
    let tool = json!({"name": "f", "description": "described"});
    let openai = json!({"max_tokens": 1, "tools": [{"function": tool}], "messages": [
        {"role": "system", "content": "rules"},
        {"role": "user", "content": "question"},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": {"a": "passed"}}}]},
        {"role": "tool", "tool_call_id": "c", "content": "found"},
        {"role": "user", "content": "aside"},
        {"role": "user", "content": "afterthought"},
    ]});
    let anthropic = json!({"max_tokens": 1, "tools": [&tool], "system": "rules", "messages": [
        {"role": "user", "content": "question"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": "passed"}}]},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "c", "content": "found"},
            {"type": "text", "text": "aside"},
        ]},
        {"role": "user", "content": "afterthought"},
    ]});
    let responses = json!({
        "max_output_tokens": 1,
        "tools": [merged(tool, json!({"type": "function"}))],
        "instructions": "rules",
        "input": [
            {"role": "user", "content": "question"},
            {"role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": r#"{"a": "passed"}"#},
            {"type": "function_call_output", "call_id": "c", "output": "found"},
            {"role": "user", "content": "aside"},
            {"role": "user", "content": "afterthought"},
        ],
    });
    let bodies = [(CHAT, openai), (MESSAGES, anthropic), (RESPONSES, responses)];
    for (text, parts) in [
        ("described", ["tools", "tools", "tools"]),
        ("rules", ["messages[0]", "system", "instructions"]),
        ("question", ["messages[1]", "messages[0]", "input[0]"]),
        ("passed", ["messages[2]", "messages[1]", "input[2]"]),
        ("found", ["messages[3]", "messages[2]", "input[3]"]),
        ("aside", ["messages[4]", "messages[2]", "input[4]"]),
        ("afterthought", ["messages[5]", "messages[3]", "input[5]"]),
    ] {
        assert_eq!(bodies.each_ref().map(|(route, body)| part_of_edit(route, body, text)), parts, "{text}");
    }
    assert_eq!(part_of_edit(COMPLETIONS, &json!({"prompt": "A raw text.", "max_tokens": 1}), "text"), "prompt");

    let client = guest("streaming");
    client.post(CHAT, chat("A", "B")).ok();
    assert_eq!(miss_at(&client.stream(CHAT, chat("C", "B")).last().unwrap()), Some((3, "messages[0]")));
    let first = client.stream(MESSAGES, chat("D", "B")).next().unwrap();
    assert_eq!(miss_at(&first["message"]), Some((3, "messages[0]")));
}

#[test]
fn a_miss_is_placed_only_by_blocks_that_its_owner_still_holds() {
    let client = guest("placing");
    let ask = |client: &Client, kept, more: Value| {
        let answer = client.complete(&[prompt(1, kept), prompt(2 + kept, 5)].concat(), more);
        miss_at(&answer).map(|(token, _)| token)
    };
    for tokens in [20, 32, 40, 40, 25] {
        assert_eq!(miss_at(&client.complete(&prompt(1, tokens), json!({}))), None, "{tokens}");
    }
    for kept in [0, 15, 16, 32, 39] {
        assert_eq!(ask(&client, kept, json!({})), Some(kept.into()));
    }
    assert_eq!(ask(&client, 7, json!({"echo": true, "logprobs": 0})), Some(7));
    assert_eq!(miss_at(&client.complete(&[prompt(1, 9), vec![5]].concat(), json!({}))), Some((9, "prompt")));
    assert_eq!(ask(&client, 8, json!({"cache_salt": "another"})), None);
    assert_eq!(ask(&guest("stranger"), 8, json!({})), None);

    let brief = DAEMON.tenant("brief");
    brief.complete(&prompt(1, 40), json!({}));
    eventually("the expiry", || (DAEMON.metric("kvlodge_cache_bytes", &[("tenant", "brief")]) == 0.0).then_some(()));
    assert_eq!(ask(&brief, 8, json!({})), None);
}

#[test]
fn asking_the_same_again_after_the_reply_is_new() {
    let client = guest("polling");
    let question = json!({"role": "user", "content": words(1, 50)});
    let mut messages = vec![question.clone()];
    for _ in 0..3 {
        let answer = client.post(CHAT, json!({"messages": messages, "max_tokens": 1})).ok();
        assert_eq!((reuse(&answer).1, miss_at(&answer)), ("new", None));
        messages.extend([json!({"role": "assistant", "content": "Not yet."}), question.clone()]);
    }
}

#[test]
fn a_change_at_the_top_of_a_system_prompt_is_named_however_long_the_question() {
    let client = DAEMON.tenant("counted");
    let main_part = || {
        let tenants = DAEMON.cache()["tenants"].take();
        tenants.as_array().unwrap().iter().find(|row| row["name"] == "counted").unwrap()["main_miss_part"].clone()
    };
    let ask =
        |time, question| client.post(CHAT, chat(&format!("t={time} {}", words(0, 40)), &words(question, 60))).ok();
    assert_eq!((reuse(&ask(1, 1)), main_part()), ((0, "new"), Value::Null));
    let changed = ask(2, 2);
    assert_eq!((reuse(&changed), miss_at(&changed)), ((5, "prefix_changed"), Some((5, "messages[0]"))));
    assert_eq!(reuse(&ask(3, 3)).1, "prefix_changed");
    // All that these share with the others is their template's own text.
    for question in ["Yes", "No"] {
        let answer = client.post(CHAT, chat(&format!("t=1 {}", words(0, 40)), question)).ok();
        assert_eq!((reuse(&answer).1, miss_at(&answer).unwrap().1), ("new", "messages[1]"));
    }
    ask(4, 4);
    assert_eq!(main_part(), "messages[0]");
}

/// The whole blocks that are left of a request's prompt after its tenant has gone through its limit twice.
fn blocks_kept(route: &str, body: Value) -> u64 {
    let client = guest(&blake3::hash(format!("{route}{body}").as_bytes()).to_hex());
    client.post(route, &body).ok();
    for seed in 0..5 {
        client.complete(&prompt(seed, 128), json!({}));
    }
    reuse(&client.post(route, &body).ok()).0 / 16
}

#[test]
fn what_a_request_marks_outlasts_its_tenant_s_other_blocks() {
    let (rules, question) = (words(1, 52), words(2, 60));
    let plain = chat(&rules, &question);
    for (fields, kept) in [
        (json!({}), 0),
        (json!({"prompt_cache_retention": "in_memory"}), 0),
        (json!({"prompt_cache_retention": "24h"}), 7),
        (json!({"prompt_cache_retention": "7d"}), 7),
        (json!({"prompt_cache_options": {"ttl": "30m"}}), 7),
        (json!({"prompt_cache_options": {"ttl": "12h", "mode": "explicit"}}), 0),
        (json!({"prompt_cache_options": {"ttl": "1ms"}}), 0),
        (json!({"cache_control": {"type": "ephemeral", "ttl": "1h"}}), 7),
    ] {
        for route in [CHAT, MESSAGES] {
            assert_eq!(blocks_kept(route, merged(plain.clone(), fields.clone())), kept, "{route} {fields}");
        }
    }
    let controlled = |text| json!([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]);
    let anthropic = |system, content| json!({"max_tokens": 1, "system": system, "messages": [{"role": "user", "content": content}]});
    assert_eq!(blocks_kept(MESSAGES, anthropic(controlled(&rules), json!(question))), 4);
    assert_eq!(blocks_kept(MESSAGES, anthropic(json!(rules), controlled(&question))), 7);
    let mut openai = plain;
    openai["messages"][0]["content"] =
        json!([{"type": "text", "text": rules, "prompt_cache_breakpoint": {"mode": "explicit"}}]);
    assert_eq!(blocks_kept(CHAT, openai), 4);
    let responses = json!({"max_output_tokens": 1, "instructions": rules, "input": question});
    assert_eq!(blocks_kept(RESPONSES, merged(responses, json!({"prompt_cache_options": {"ttl": "12h"}}))), 7);
}

#[test]
fn a_prompt_can_be_warmed_without_an_answer() {
    let warmings = [json!({"max_tokens": 0}), json!({"max_tokens": 9, "prompt_cache_options": {"prewarm": true}})];
    for (number, fields) in warmings.into_iter().enumerate() {
        for (route, content, reason, ending) in [
            (CHAT, "/choices/0/message/content", "/choices/0/finish_reason", "length"),
            (MESSAGES, "/content", "/stop_reason", "max_tokens"),
        ] {
            let (client, body) = (guest(&format!("warming {number} {route}")), chat(&words(1, 40), "Why?"));
            let warmed = client.post(route, merged(body.clone(), fields.clone())).ok();
            assert!([json!(""), json!([])].contains(warmed.pointer(content).unwrap()), "{warmed}");
            assert_eq!(warmed.pointer(reason).unwrap(), ending);
            let usage = &warmed["usage"];
            assert_eq!(usage.get("completion_tokens").unwrap_or(&usage["output_tokens"]), 0);
            assert_eq!(reuse(&client.post(route, &body).ok()), (prompt_tokens(&warmed) - 1, "none"));
            let mut events = client.stream(route, merged(body, fields.clone()));
            assert!(events.any(|event| event.to_string().contains(&format!("_reason\":\"{ending}\""))));
        }
    }
    let (client, body) = (guest("warming responses"), json!({"input": words(1, 40), "max_output_tokens": 1}));
    let warmed = client.post(RESPONSES, merged(body.clone(), json!({"prompt_cache_options": {"prewarm": true}}))).ok();
    assert_eq!((&warmed["status"], &warmed["output"]), (&json!("completed"), &json!([])));
    assert_eq!(reuse(&client.post(RESPONSES, body).ok()).1, "none");
}

#[test]
fn a_cache_key_is_no_salt_and_is_shown_nowhere() {
    let reused = |tenant, key| reuse(&guest(tenant).complete(&prompt(1, 20), json!({"prompt_cache_key": key}))).0;
    let asked = [("keyed", "hush-1"), ("keyed", "hush-2"), ("keyed too", "hush-1")];
    assert_eq!(asked.map(|(tenant, key)| reused(tenant, key)), [0, 19, 0]);
    let answer = guest("keyed").post(CHAT, merged(chat("A", "B"), json!({"prompt_cache_key": "hush-".repeat(900)})));
    DAEMON.logged_request(answer.headers["x-request-id"].to_str().unwrap());
    for text in [answer.ok().to_string(), DAEMON.log(), DAEMON.cache().to_string(), DAEMON.admin().get("/metrics").text]
    {
        assert!(!text.contains("hush-"), "{text}");
    }
}
