//! What a prefix costs from disk and from a peer, and what a forwarded request's hop adds.

use std::process::Command;
use std::time::Instant;

use kvlodge_tests::{BLOCK_BYTES, Daemon, Manifests, Signal, completion, eventually, merged, prompt};
use serde_json::{Value, json};

const PROGRAM: &str = env!("CARGO_BIN_EXE_kvlodge");
/// Whole blocks, and the one token that is always computed.
const TOKENS: u32 = 2048 + 1;
const HOPS: usize = 101;
const COPIES: usize = 7;

struct Timed {
    milliseconds: f64,
    replica: String,
    answer: Value,
}

fn first_token(daemon: &Daemon, tokens: &[u32]) -> Timed {
    let (client, body) = (daemon.tenant("a"), merged(completion(tokens), json!({"logprobs": 0})).to_string());
    let started = Instant::now();
    let response = client.post("/v1/completions", body);
    let milliseconds = started.elapsed().as_secs_f64() * 1e3;
    Timed {
        milliseconds,
        replica: response.headers["x-kvlodge-replica"].to_str().unwrap().into(),
        answer: response.ok(),
    }
}

fn print(case: &str, timed: &Timed, computed: &Timed) {
    let cached = &timed.answer["usage"]["prompt_tokens_details"]["cached_tokens"];
    let bits = if timed.answer["choices"] == computed.answer["choices"] { "the same" } else { "DIFFERENT" };
    println!("{case:<34} {:>7.0} ms, {cached} tokens reused, {bits} bits", timed.milliseconds);
}

fn manifests() -> Manifests {
    Manifests::new(160, json!({"a": {}}))
}

fn from_disk(tokens: &[u32]) -> Timed {
    let (volume, mut manifests) = (tempfile::tempdir().unwrap(), manifests());
    manifests.model["kvCache"]["spill"] = json!({"path": volume.path(), "size": "1Gi"});
    let mut daemon = Daemon::start(PROGRAM, &manifests);
    let computed = first_token(&daemon, tokens);
    print("computed", &computed, &computed);
    daemon.signal(Signal::TERM);
    daemon.wait();
    // GNU dd can drop a file from the page cache, so that the read is a real one.
    let uncache = r#"sync; for file in "$0"/*/*.block; do dd if="$file" iflag=nocache count=0 status=none; done"#;
    assert!(Command::new("sh").args(["-c", uncache]).arg(volume.path()).status().unwrap().success());
    print("from disk, after a restart", &first_token(&Daemon::start(PROGRAM, &manifests), tokens), &computed);
    computed
}

/// The copy takes what the first token takes longer than it does a second time.
fn copy(join: impl Fn() -> Daemon, tokens: &[u32], computed: &Timed) {
    let mut copies = Vec::new();
    for _ in 0..COPIES {
        let daemon = join();
        // So that neither figure has the costs of a daemon's first request.
        first_token(&daemon, &prompt(3, 2));
        let copied = first_token(&daemon, tokens);
        copies.push((copied.milliseconds - first_token(&daemon, tokens).milliseconds, copied));
    }
    copies.sort_by(|(one, _), (other, _)| one.total_cmp(other));
    let (milliseconds, median) = &copies[COPIES / 2];
    print("from a peer", median, computed);
    let megabytes = (u64::from(TOKENS / 16) * BLOCK_BYTES) as f64 / 1e6;
    let rate = megabytes / milliseconds;
    println!("the copy moves {megabytes:.0} MB in {milliseconds:.0} ms, or {rate:.2} GB a second: median of {COPIES}");
}

fn between_peers(tokens: &[u32], computed: &Timed) {
    let idle = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let holder = Daemon::start_with(PROGRAM, &manifests(), &["--peers", &idle.local_addr().unwrap().to_string()]);
    first_token(&holder, tokens);
    let join = |manifests: &Manifests| {
        let daemon = Daemon::start_with(PROGRAM, manifests, &["--peers", &holder.admin_address]);
        eventually("the peer", || (daemon.metric("kvlodge_peers", &[]) == 1.0).then_some(()));
        daemon
    };
    // Under another policy it copies blocks, and forwards nothing.
    let mut other = manifests();
    other.tenant("a")["ttl"] = "1h".into();
    copy(|| join(&other), tokens, computed);

    // Each replica holds one prompt, so that their shares of the requests stay even.
    let (second, short) = (join(&manifests()), prompt(2, 257));
    let holder_of = |tokens| {
        let replica = first_token(&second, tokens).replica;
        if replica == holder.address { [&holder, &second] } else { [&second, &holder] }
    };
    let mut cases = [(tokens, holder_of(tokens), Vec::new()), (&short[..], holder_of(&short), Vec::new())];
    for _ in 0..HOPS {
        for (tokens, [near, far], added) in &mut cases {
            let [direct, forwarded] = [*near, *far].map(|entry| first_token(entry, tokens));
            if direct.replica == near.address && forwarded.replica == near.address {
                added.push(forwarded.milliseconds - direct.milliseconds);
            }
        }
    }
    for (tokens, _, mut added) in cases {
        added.sort_by(f64::total_cmp);
        let median = added.get(added.len() / 2).copied().unwrap_or(f64::NAN);
        println!(
            "a hop adds {median:.1} ms to a warm prompt of {} tokens: median of {} pairs",
            tokens.len(),
            added.len()
        );
    }
}

fn main() {
    let tokens = prompt(1, TOKENS);
    println!("First token of a {TOKENS}-token prompt");
    between_peers(&tokens, &from_disk(&tokens));
}
