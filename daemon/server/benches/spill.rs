//! The share of evicted blocks that reach the disk, when a prompt takes the whole pool.

use kvlodge_tests::{Daemon, Manifests, eventually, prompt};
use serde_json::json;

const PROGRAM: &str = env!("CARGO_BIN_EXE_kvlodge");
/// They are nearly twice what the queue of writes holds.
const BLOCKS: u32 = 500;

fn cached_blocks(daemon: &Daemon, seed: u32) -> u64 {
    let answer = daemon.tenant("a").complete(&prompt(seed, BLOCKS * 16 + 1), json!({}));
    answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() / 16
}

fn spilled(daemon: &Daemon, outcome: &str) -> f64 {
    daemon.metric("kvlodge_spill_blocks_total", &[("outcome", outcome)])
}

/// Brings back a prompt that has left the pool, and so evicts the other.
fn print_return(daemon: &Daemon, seed: u32, evictor: &str) {
    let mut written = f64::NAN;
    eventually("the disk to rest", || {
        std::thread::sleep(std::time::Duration::from_secs(1));
        let before = std::mem::replace(&mut written, spilled(daemon, "written"));
        (written == before).then_some(())
    });
    let skipped = spilled(daemon, "skipped");
    let blocks = cached_blocks(daemon, seed);
    let share = 100.0 * blocks as f64 / f64::from(BLOCKS);
    println!(
        "evicted by {evictor:<26} {blocks} blocks come back, or {share:.1}%; {written} written, {skipped} skipped so far"
    );
}

fn main() {
    let volume = tempfile::tempdir().unwrap();
    let mut manifests = Manifests::new(u64::from(BLOCKS) + 1, json!({"a": {}}));
    manifests.model["kvCache"]["spill"] = json!({"path": volume.path(), "size": "1Gi"});
    let daemon = Daemon::start(PROGRAM, &manifests);
    println!("Two prompts of {BLOCKS} blocks, in a pool that holds one");
    cached_blocks(&daemon, 1);
    cached_blocks(&daemon, 2);
    print_return(&daemon, 1, "a prompt that is computed:");
    print_return(&daemon, 2, "one that comes from disk:");
}
