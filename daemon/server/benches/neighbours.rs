//! What other work does to a first token: other tenants' backlog and cache, and a stream beside a long prompt.

use std::time::Instant;

use kvlodge_tests::{Client, Daemon, Manifests, completion, eventually, merged, prompt};
use serde_json::json;

const ROUNDS: u32 = 9;
const LONG_ROUNDS: u32 = 5;
const QUIET_TOKENS: u32 = 64;
const BACKLOG: u32 = 50;
const BACKLOG_TOKENS: u32 = 2048;

fn first_token(client: &Client, seed: u32) -> (f64, u64) {
    first_token_of(client, &prompt(seed, QUIET_TOKENS))
}

/// Milliseconds to the answer of one token, and the tokens that were reused.
fn first_token_of(client: &Client, prompt: &[u32]) -> (f64, u64) {
    let started = Instant::now();
    let answer = client.complete(prompt, json!({}));
    let cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    (started.elapsed().as_secs_f64() * 1e3, cached)
}

fn print(case: &str, mut samples: Vec<(f64, u64)>) {
    samples.sort_by(|a, b| a.0.total_cmp(&b.0));
    let [least, median, most] = [0, samples.len() / 2, samples.len() - 1].map(|index| samples[index].0);
    let cached = samples.iter().map(|sample| sample.1).max().unwrap();
    println!("{case:<44} {median:>7.0} {least:>7.0} {most:>7.0} {cached:>7}");
}

fn long_prompt_beside_a_stream(daemon: &Daemon, client: &Client) {
    let mut alone = Vec::new();
    let mut beside = Vec::new();
    for round in 0..LONG_ROUNDS {
        alone.push(first_token_of(client, &prompt(400 + round, BACKLOG_TOKENS)));
        let sampled = json!({"max_tokens": 1000, "temperature": 1, "top_k": 40, "ignore_eos": true});
        let mut stream = client.stream("/v1/completions", merged(completion(&prompt(500 + round, 32)), sampled));
        stream.next().unwrap();
        beside.push(first_token_of(client, &prompt(600 + round, BACKLOG_TOKENS)));
        drop(stream);
        daemon.until_idle();
    }
    println!("First token of a {BACKLOG_TOKENS}-token prompt, in ms, over {LONG_ROUNDS} rounds");
    print("alone", alone);
    print("beside one stream of the same tenant", beside);
}

fn main() {
    let manifests = Manifests::new(1024, json!({"quiet": {"memory": {"guaranteed": "10%"}}, "neighbour": {}}));
    let daemon = Daemon::start(env!("CARGO_BIN_EXE_kvlodge"), &manifests);
    let (quiet, neighbour) = (daemon.tenant("quiet"), daemon.tenant("neighbour"));
    first_token(&quiet, 0);
    println!("{:<44} {:>7} {:>7} {:>7} {:>7}", "", "median", "least", "most", "reused");
    long_prompt_beside_a_stream(&daemon, &quiet);
    println!("First token of a {QUIET_TOKENS}-token prompt, in ms, over {ROUNDS} rounds");

    let (mut unseen, mut theirs, mut own) = (Vec::new(), Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        first_token(&neighbour, 100 + round);
        // The two cases take turns at coming first, so that neither gains from its place.
        let mut cases = [(&mut unseen, round), (&mut theirs, 100 + round)];
        cases.rotate_left(round as usize % 2);
        for (samples, seed) in cases {
            samples.push(first_token(&quiet, seed));
        }
        own.push(first_token(&quiet, round));
    }
    print("alone, cached by nobody", unseen);
    print("alone, cached by another tenant", theirs);
    print("alone, cached by the same tenant", own);

    let prompts: Vec<_> = (0..BACKLOG).map(|number| prompt(200 + number, BACKLOG_TOKENS)).collect();
    let _backlog = neighbour.stream("/v1/completions", merged(completion(&[]), json!({"prompt": prompts})));
    eventually("the backlog to start", || (daemon.cache()["running_requests"] != 0).then_some(()));
    let beside = (0..ROUNDS).map(|round| first_token(&quiet, 300 + round)).collect();
    print(&format!("beside {BACKLOG} prompts of {BACKLOG_TOKENS}, cached by nobody"), beside);
    println!("The neighbour still had {} requests waiting.", daemon.cache()["waiting_requests"]);
}
