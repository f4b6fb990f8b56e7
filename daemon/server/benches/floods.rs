//! The gaps between one tenant's tokens while another misbehaves within the limits.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use kvlodge_tests::{Daemon, Manifests, completion, costly, merged, prompt};
use serde_json::json;

const COMPLETIONS: &str = "/v1/completions";
const TOKENS: usize = 10;

/// Repeats `flood` for as long as the stream lasts.
fn beside(daemon: &Daemon, what: &str, flood: impl Fn() + Sync) {
    daemon.until_idle();
    // Sampled, so that a step gives one token.
    let sampled = json!({"max_tokens": TOKENS + 1, "temperature": 2, "seed": 1, "logprobs": 0});
    let stream = daemon.tenant("polite").stream(COMPLETIONS, merged(completion(&prompt(1, 8)), sampled));
    let is_over = AtomicBool::new(false);
    let times: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                flood();
            }
        });
        let times = stream.take(TOKENS + 1).map(|_| Instant::now()).collect();
        is_over.store(true, Ordering::Relaxed);
        times
    });
    let mut gaps: Vec<_> = times.windows(2).map(|pair| (pair[1] - pair[0]).as_millis()).collect();
    gaps.sort_unstable();
    println!("{what:<44} {:>7} {:>7}", gaps[TOKENS / 2], gaps[TOKENS - 1]);
}

fn main() {
    kvlodge_tests::allow_many_connections();
    let manifests = Manifests::new(1024, json!({"polite": {"memory": {"guaranteed": "10%"}}, "rude": {}}));
    let daemon = Daemon::start(env!("CARGO_BIN_EXE_kvlodge"), &manifests);
    let (rude, pause) = (daemon.tenant("rude"), || std::thread::sleep(Duration::from_millis(100)));
    println!("{:<44} {:>7} {:>7}", "Milliseconds between tokens, beside", "median", "longest");
    beside(&daemon, "nothing", pause);

    let slow: Vec<_> = (0..3000).map(|_| rude.announce("/tokenize", 30_000_000)).collect();
    beside(&daemon, "3,000 senders of ten bytes a second", || {
        slow.iter().for_each(|mut connection| connection.write_all(b" ").unwrap());
        pause();
    });
    drop(slow);

    rude.post(COMPLETIONS, costly::echoes(1000)).ok();
    let plain = merged(completion(&[]), json!({"prompt": vec!["a"; 16], "n": 16, "max_tokens": 3}));
    for (what, body) in [
        ("256 choices", plain),
        ("256 choices, echoing 20 MB", costly::echoes(1000)),
        ("256 choices, the largest stop list", costly::stop_list()),
        ("256 choices, a large schema", costly::large_schema()),
        ("256 choices, a slow schema", costly::slow_schema()),
    ] {
        let body = body.to_string();
        beside(&daemon, what, || _ = rude.post(COMPLETIONS, &body));
    }
}
