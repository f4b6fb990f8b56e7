//! `kvCache.dtype: int8`.

use std::process::Command;

use kvlodge_tests::{Daemon, Manifests, Signal, merged, prompt, write_small_model};
use serde_json::{Value, json};

use crate::{PROGRAM, reuse};

/// Sixteen tokens of SmolLM2-135M.
const INT8_BLOCK_BYTES: u64 = 16 * 11_880;

/// With the memory of `blocks` blocks in bf16.
fn in_int8(blocks: u64, tenants: Value) -> Manifests {
    let mut manifests = Manifests::new(blocks, tenants);
    manifests.model["kvCache"]["dtype"] = json!("int8");
    manifests
}

#[test]
fn the_same_memory_holds_more_tokens_and_budgets_count_their_bytes() {
    let tenants = json!({"all": {}, "small": {"memory": {"limit": 3 * INT8_BLOCK_BYTES}}});
    let daemon = Daemon::start(PROGRAM, &in_int8(16, tenants));
    assert_eq!(daemon.metric("vllm:cache_config_info", &[("num_gpu_blocks", "31")]), 1.0);
    assert_eq!(daemon.cache()["pool_bytes"], 31 * INT8_BLOCK_BYTES);
    let largest = |tenant| daemon.tenant(tenant).get("/v1/models").ok()["data"][0]["max_model_len"].clone();
    assert_eq!([largest("all"), largest("small")], [31 * 16, 3 * 16]);

    let reused = |seed| reuse(&daemon.tenant("all").complete(&prompt(seed, 159), json!({}))).0;
    assert_eq!([1, 2, 3, 1].map(reused), [0, 0, 0, 158]);
    daemon.until_idle();
    let held = daemon.metric("kvlodge_cache_bytes", &[("tenant", "all")]) as u64;
    assert!(held >= 29 * INT8_BLOCK_BYTES && held.is_multiple_of(INT8_BLOCK_BYTES), "{held}");
}

#[test]
fn the_flag_applies() {
    let model = tempfile::tempdir().unwrap();
    write_small_model(model.path());
    let flags = ["serve", "--kv-dtype", "int8", "--kv-memory", "1Mi", "--model"];
    let daemon = Daemon::spawn(Command::new(PROGRAM).args(flags).arg(model.path())).ready();
    let loaded = daemon.logged("loaded").remove(0);
    assert_eq!(loaded["kv_dtype"], "int8");
    assert_eq!(loaded["pool_tokens"], 3840);
}

#[test]
fn an_answer_has_the_same_bits_cold_warm_batched_and_preempted() {
    let daemon = Daemon::start(PROGRAM, &in_int8(4, json!({"a": {}})));
    let (client, scored) = (daemon.tenant("a"), json!({"max_tokens": 24, "logprobs": 3}));
    // The prompts take six of the seven blocks, and their answers as many again.
    let prompts = [2, 3, 4].map(|seed| prompt(seed, 28));
    let together = client.complete(&[], merged(scored.clone(), json!({"prompt": prompts, "cache_salt": "together"})));
    assert!(daemon.metric("kvlodge_preemptions_total", &[]) > 0.0);
    for (index, prompt) in prompts.iter().enumerate() {
        for reused in [0, 27] {
            let alone = client.complete(prompt, scored.clone());
            assert_eq!(reuse(&alone).0, reused);
            assert_eq!(alone["choices"][0]["logprobs"], together["choices"][index]["logprobs"]);
        }
    }
}

#[test]
fn blocks_on_disk_come_back_only_to_their_own_dtype() {
    let volume = tempfile::tempdir().unwrap();
    let mut manifests = Manifests::new(4, json!({"a": {}}));
    manifests.model["kvCache"]["spill"] = json!({"path": volume.path(), "size": "20Mi"});
    let mut start_ask_and_stop = |dtype: &str| {
        manifests.model["kvCache"]["dtype"] = json!(dtype);
        let mut daemon = Daemon::start(PROGRAM, &manifests);
        let answer = daemon.tenant("a").complete(&prompt(1, 49), json!({"max_tokens": 2, "logprobs": 3}));
        assert_eq!(daemon.metric("kvlodge_spill_blocks_total", &[("outcome", "damaged")]), 0.0);
        daemon.signal(Signal::TERM);
        assert!(daemon.wait().success());
        (reuse(&answer).0, answer["choices"].clone())
    };
    let (_, bf16) = start_ask_and_stop("bf16");
    let (reused, int8) = start_ask_and_stop("int8");
    assert_eq!(reused, 0);
    assert_ne!(int8, bf16);
    assert_eq!(start_ask_and_stop("int8"), (48, int8));
    assert_eq!(start_ask_and_stop("bf16"), (0, bf16));
}
