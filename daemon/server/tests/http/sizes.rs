//! What a recurrent state and a window do to the sizes that the daemon works out.

use std::path::Path;
use std::process::Command;

use kvlodge_tests::{Daemon, Manifests, merged, prompt, write_small_hybrid_model};
use serde_json::{Value, json};

use crate::commands::{SERVE, fails};
use crate::families::small_model_with;
use crate::{PROGRAM, reuse};

fn inspected(model: &Path) -> String {
    String::from_utf8(Command::new(PROGRAM).arg("inspect").arg(model).output().unwrap().stdout).unwrap()
}

fn serve(model: &Path, memory: &str, context: usize) -> Daemon {
    let mut manifests = Manifests::of_model(model, 1, json!({"a": {}}));
    manifests.model["kvCache"]["memory"] = json!(memory);
    manifests.model["maxContext"] = json!(context);
    Daemon::start(PROGRAM, &manifests)
}

fn longest(daemon: &Daemon) -> Value {
    let served = daemon.tenant("a").get("/v1/models").ok()["data"][0]["max_model_len"].take();
    assert_eq!(daemon.logged("loaded")[0]["max_context"], served);
    served
}

/// Each of its four layers takes 128 bytes a token, and one of them stays in the token's block.
#[test]
fn a_window_lets_a_pool_hold_a_longer_sequence() {
    let model = small_model_with(|llama| merged(llama, json!({"model_type": "mistral", "sliding_window": 100})));
    let report = inspected(model.path());
    assert!(report.contains("window        100 tokens, behind which a token takes 128 B\n"), "{report}");
    assert!(report.contains("8192 tokens, which take 1.23 MiB of KV\n"), "{report}");

    // All layers of 1,024 tokens would fill it. A window and a step span 40 blocks of tokens.
    let daemon = serve(model.path(), "512Ki", 8192);
    assert_eq!(longest(&daemon), (256 - 3 * 40) * 16);
    let ask = || daemon.tenant("a").complete(&prompt(1, 1500), json!({"max_tokens": 3, "logprobs": 2}));
    let (cold, warm) = (ask(), ask());
    assert_eq!(reuse(&warm).0, 1499);
    assert_eq!(cold["choices"], warm["choices"]);

    let within_the_window = serve(model.path(), "512Ki", 100);
    assert_eq!(within_the_window.metric("vllm:cache_config_info", &[("num_gpu_blocks", "64")]), 1.0);
}

/// Its blocks have 2 KiB, and its state takes four.
#[test]
fn a_state_comes_off_the_longest_sequence() {
    let model = tempfile::tempdir().unwrap();
    write_small_hybrid_model(model.path());
    let report = inspected(model.path());
    assert!(report.contains("8.00 KiB for each request and each snapshot, as much as 64 tokens\n"), "{report}");
    assert!(report.contains("8192 tokens, which take 1.01 MiB of KV and state\n"), "{report}");

    assert_eq!(longest(&serve(model.path(), "64Ki", 8192)), (32 - 4) * 16);
    let too_small =
        Command::new(PROGRAM).args(SERVE).args(["--kv-memory", "8Ki", "--model"]).arg(model.path()).output();
    fails(too_small.unwrap(), &["--kv-memory", "state", "needs 10240"]);
}
