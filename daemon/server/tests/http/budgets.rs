use kvlodge_tests::{BLOCK_BYTES, Daemon, Manifests, completion, eventually, merged, prompt};
use serde_json::{Value, json};

use crate::shared::{DAEMON, guest};
use crate::{COMPLETIONS, PROGRAM, reuse};

#[test]
fn a_full_pool_keeps_guarantees_answers_and_accounts() {
    let tenants = json!({"quiet": {"memory": {"guaranteed": 2 * BLOCK_BYTES}}, "loud": {}});
    let daemon = Daemon::start(PROGRAM, &Manifests::new(8, tenants));
    let (quiet, loud) = (daemon.tenant("quiet"), daemon.tenant("loud"));
    let largest = |client: &kvlodge_tests::Client| client.get("/v1/models").ok()["data"][0]["max_model_len"].clone();
    assert_eq!((largest(&quiet), largest(&loud)), (json!(128), json!(96)));
    quiet.complete(&prompt(1, 31), json!({}));

    // Three prompts fill the six other blocks, and each needs one more to finish.
    let prompts = [2, 3, 4].map(|seed| prompt(seed, 28));
    let scored = json!({"max_tokens": 8, "logprobs": 3});
    let together = merged(scored.clone(), json!({"prompt": prompts}));
    let mut answers = vec![loud.complete(&[], together.clone())];
    assert!(daemon.metric("kvlodge_preemptions_total", &[]) > 0.0);
    let roomy = guest("roomy");
    let cold = roomy.complete(&prompts[2], merged(scored.clone(), json!({"cache_salt": "alone"})));
    let (batched, warm) = (roomy.complete(&[], together), roomy.complete(&prompts[2], scored));
    assert_eq!([&cold, &batched, &warm].map(|answer| reuse(answer).0), [0, 0, 27]);
    assert_eq!(answers[0]["choices"], batched["choices"]);
    assert_eq!(cold["choices"], warm["choices"]);
    assert_eq!(cold["choices"][0]["logprobs"], batched["choices"][2]["logprobs"]);

    // The largest request takes every block that is not guaranteed.
    answers.push(loud.complete(&prompt(5, 94), json!({"max_tokens": null})));
    assert_eq!(
        (&answers[1]["usage"]["total_tokens"], &answers[1]["choices"][0]["finish_reason"]),
        (&json!(96), &json!("length"))
    );
    answers.push(loud.complete(&prompts[0], json!({})));
    assert_eq!(reuse(&answers[2]), (0, "evicted"));
    assert_eq!(reuse(&quiet.complete(&prompt(1, 31), json!({}))), (30, "none"));
    assert_eq!(daemon.metric("kvlodge_guarantee_breaches_total", &[]), 0.0);

    let sum =
        |field: &str| answers.iter().map(|answer| answer.pointer(field).and_then(Value::as_f64).unwrap()).sum::<f64>();
    let metric = |name| daemon.metric(name, &[("tenant", "loud"), ("model_name", "smol")]);
    let (prompt, cached) = (sum("/usage/prompt_tokens"), sum("/usage/prompt_tokens_details/cached_tokens"));
    assert_eq!(metric("kvlodge_prompt_tokens_total"), prompt);
    assert_eq!(metric("kvlodge_cached_tokens_total"), cached);
    assert_eq!(metric("kvlodge_missed_tokens_total"), prompt - cached);
    assert_eq!(metric("kvlodge_generated_tokens_total"), sum("/usage/completion_tokens"));
    assert_eq!(daemon.metric("kvlodge_requests_total", &[("route", COMPLETIONS), ("code", "200")]), 5.0);
    assert_eq!(daemon.metric("kvlodge_cached_tokens_total", &[("tenant", "quiet")]), 30.0);
    assert_eq!(daemon.metric("kvlodge_time_to_first_token_seconds_count", &[("cache", "cold")]), 6.0);
    assert_eq!(
        daemon.metric("kvlodge_time_to_first_token_seconds_count", &[("cache", "warm"), ("prefix", "1-255")]),
        1.0
    );
    assert_eq!(daemon.metric("kvlodge_inter_token_seconds_count", &[]), 3.0 * 7.0 + 1.0);
    assert_eq!(daemon.metric("vllm:kv_cache_usage_perc", &[]), 0.0);
    let free = daemon.cache()["free_bytes"].as_f64().unwrap();
    assert_eq!(daemon.metric("kvlodge_cache_bytes", &[]) + free, daemon.metric("kvlodge_cache_capacity_bytes", &[]));
}

#[test]
fn a_tenant_whose_guarantee_is_its_limit_borrows_nothing_and_loses_nothing() {
    let fixed = json!({"memory": {"guaranteed": 2 * BLOCK_BYTES, "limit": 2 * BLOCK_BYTES}});
    let daemon = Daemon::start(PROGRAM, &Manifests::new(6, json!({"fixed": fixed, "loud": {}})));
    let ask = |tenant, seed, tokens| daemon.tenant(tenant).complete(&prompt(seed, tokens), json!({}));
    // What it sees is the same beside an empty pool and a full one.
    for (first, second, is_crowded) in [(1, 2, false), (3, 4, true)] {
        ask("fixed", first, 31);
        ask("fixed", second, 31);
        for seed in [5, 6].into_iter().filter(|_| is_crowded) {
            ask("loud", seed, 63);
        }
        assert_eq!(reuse(&ask("fixed", second, 31)), (30, "none"));
        assert_eq!(reuse(&ask("fixed", first, 31)), (0, "limit"));
    }
    assert_eq!(daemon.metric("kvlodge_evicted_blocks_total", &[("tenant", "loud")]), 4.0);
}

#[test]
fn a_limit_bounds_the_request_and_evicts_the_tenant_itself() {
    let client = DAEMON.tenant("small");
    for (tokens, max_tokens) in [(49, None), (40, Some(9)), (1, Some(u64::MAX))] {
        let body = merged(completion(&prompt(1, tokens)), json!({"max_tokens": max_tokens}));
        let refusal = client.post(COMPLETIONS, body).refused(400, "is 48 tokens");
        assert_eq!(refusal["error"]["code"], "context_length_exceeded");
    }
    client.complete(&prompt(1, 20), json!({}));
    let choices = client.complete(&prompt(2, 46), json!({"max_tokens": 2, "n": 2}));
    assert_eq!((&choices["usage"]["prompt_tokens"], &choices["usage"]["completion_tokens"]), (&json!(46), &json!(4)));
    assert_eq!(reuse(&client.complete(&prompt(1, 20), json!({}))), (0, "limit"));
    assert!(DAEMON.metric("kvlodge_cache_bytes", &[("tenant", "small")]) <= 3.0 * BLOCK_BYTES as f64);
}

#[test]
fn a_full_queue_turns_away_its_tenant_alone_and_hanging_up_empties_it() {
    let client = DAEMON.tenant("backlog");
    let prompts: Vec<_> = (0..256).map(|seed| prompt(seed, 17)).collect();
    let flood = merged(completion(&[]), json!({"prompt": prompts, "max_tokens": 15}));
    let stream = client.stream(COMPLETIONS, flood.clone());
    let refusal = client.post(COMPLETIONS, flood);
    assert_eq!(refusal.headers["retry-after"], "1");
    refusal.refused(429, "256 waiting requests");
    guest("beside-a-backlog").complete(&prompt(1, 2), json!({}));
    let report = DAEMON.cache();
    assert!(report["waiting_at_limit"].as_u64().unwrap() > 200, "{report}");
    assert!(DAEMON.metric("vllm:num_requests_waiting", &[]) > 200.0);

    drop(stream);
    eventually("the queue to empty", || (DAEMON.cache()["waiting_requests"].as_u64()? < 10).then_some(()));
    assert_eq!(DAEMON.metric("kvlodge_requests_total", &[("tenant", "backlog"), ("code", "499")]), 1.0);
    assert!(DAEMON.metric("kvlodge_generated_tokens_total", &[("tenant", "backlog")]) < 200.0 * 15.0);
}
