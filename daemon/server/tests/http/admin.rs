use kvlodge_tests::{Manifests, merged};
use serde_json::json;

use crate::shared::{DAEMON, GATEWAY_KEY, SALT, SUPPORT, guest};
use crate::{CHAT, MESSAGES, chat, prompt_tokens};

#[test]
fn logs_and_the_admin_port_name_the_request_and_hold_no_prompt_key_or_salt() {
    let key = Manifests::key("salted");
    let client = DAEMON.client(&[("x-api-key", &key), ("x-request-id", "traced-1")]);
    let body = merged(chat("confidential", "confidential"), json!({"cache_salt": "request-salt"}));
    let response = client.post(CHAT, &body);
    assert_eq!(response.headers["x-request-id"], "traced-1");
    let tokens = prompt_tokens(&response.ok());
    client.post(MESSAGES, merged(body.clone(), json!({"temperature": "confidential"}))).refused(400, "confidential");
    client.post(CHAT, merged(body.clone(), json!({"model": "confidential"}))).refused(404, "confidential");
    client.get("/v1/embeddings?key=confidential").refused(404, "no route");
    let last = DAEMON.client(&[("x-api-key", "sk-mistyped"), ("x-request-id", "traced-2")]);
    last.post(CHAT, &body).refused(401, "not valid");
    assert_eq!(DAEMON.logged_request("traced-2")["error"], "invalid_api_key");

    let line = DAEMON.logged_request("traced-1");
    assert_eq!(
        [&line["tenant"], &line["status"], &line["prompt_tokens"]],
        [&json!("salted"), &json!(200), &json!(tokens)]
    );
    let shown = ["/cache", "/metrics", "/"].map(|path| DAEMON.admin().get(path).text).concat() + &DAEMON.log();
    for secret in ["confidential", "request-salt", "sk-mistyped", &key, GATEWAY_KEY, SALT, SUPPORT] {
        assert!(!shown.contains(secret), "{secret}");
    }
    assert!(DAEMON.log().lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()));
}

#[test]
fn every_documented_metric_is_served_and_no_other() {
    guest("a-name-from-the-gateway").post(CHAT, chat("A", "B")).ok();
    let metrics = DAEMON.admin().get("/metrics").text;
    let mut served: Vec<_> =
        metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/metrics.md")).unwrap();
    let first_cells = page.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let mut documented: Vec<_> =
        first_cells.filter(|name| name.starts_with("kvlodge_") || name.starts_with("vllm:")).collect();
    // Only a GPU has this one, and `gpu.rs` reads it there.
    served.push("kvlodge_kernel_fallback");
    served.sort_unstable();
    documented.sort_unstable();
    assert_eq!(served, documented);
    assert!(metrics.lines().all(|line| line.starts_with('#') || line.contains(r#"model_name="smol""#)));
    assert!(!metrics.contains("a-name-from-the-gateway"));
    assert!(DAEMON.metric("kvlodge_prompt_tokens_total", &[("tenant", "_unlisted")]) > 0.0);
    assert_eq!(DAEMON.metric("vllm:cache_config_info", &[("block_size", "16"), ("num_gpu_blocks", "400")]), 1.0);
    assert_eq!(DAEMON.cache()["largest_request"]["_unlisted"], 640);
    assert_eq!(DAEMON.admin().get("/healthz").status, 200);
    assert_eq!(DAEMON.client(&[]).get("/metrics").status, 404);
}
