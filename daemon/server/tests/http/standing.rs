//! `GET /v1/cache`.

use kvlodge_tests::{Client, Daemon, Manifests, prompt};
use serde_json::{Value, json};

use crate::PROGRAM;
use crate::flags::small_model;

/// In blocks: its guarantee, its limit and what it holds. Then its prompt, reused, missed and generated tokens.
fn figures(client: &Client) -> Value {
    let own = client.get("/v1/cache").ok();
    let blocks = |key: &str| own[key].as_u64().unwrap() / own["block_bytes"].as_u64().unwrap();
    json!([
        [blocks("guaranteed_bytes"), blocks("limit_bytes"), blocks("retained_bytes")],
        [own["prompt_tokens"], own["cached_tokens"], own["missed_tokens"], own["generated_tokens"]],
    ])
}

#[test]
fn a_tenant_sees_its_own_standing_and_nothing_of_another() {
    let model = small_model();
    let tenants = json!({"acme": {"memory": {"guaranteed": "10%", "limit": "50%"}, "ttl": "1h"}, "idle": {}});
    let mut manifests = Manifests::of_model(model.path(), 40, tenants);
    manifests.policy["trustedHeader"] = json!({"allowUnauthenticated": true});
    manifests.policy["unlistedTenants"] = json!({"memory": {"limit": "10%"}});
    let daemon = Daemon::start(PROGRAM, &manifests);
    let guest = |name| daemon.client(&[("x-tenant-id", name)]);
    let bystanders = || [daemon.tenant("idle"), guest("quiet")].map(|client| client.get("/v1/cache").ok());
    let before = bystanders();

    for _ in 0..2 {
        daemon.tenant("acme").complete(&prompt(1, 32), json!({}));
    }
    guest("one").complete(&prompt(2, 16), json!({}));
    for seed in [3, 4] {
        guest("two").complete(&prompt(seed, 48), json!({}));
    }
    assert_eq!(bystanders(), before);
    assert_eq!(figures(&guest("quiet")), json!([[0, 4, 0], [0, 0, {}, 0]]));
    assert_eq!(figures(&daemon.tenant("acme")), json!([[4, 20, 2], [64, 31, {"new": 32, "none": 1}, 2]]));
    assert_eq!(figures(&guest("two")), json!([[0, 4, 4], [96, 0, {"new": 96}, 2]]));
    let lost_to_limit = |name| guest(name).get("/v1/cache").ok()["evicted_blocks"]["limit"].clone();
    assert_eq!([lost_to_limit("one"), lost_to_limit("two")], [0, 2]);
    assert_eq!(daemon.metric("kvlodge_prompt_tokens_total", &[("tenant", "_unlisted")]), 112.0);

    manifests.tenant("acme")["ttl"] = "2h".into();
    daemon.edit(&manifests);
    assert_eq!(figures(&guest("one")), json!([[0, 4, 1], [16, 0, {"new": 16}, 1]]));
    assert_eq!(daemon.tenant("acme").get("/v1/cache").ok()["ttl_seconds"], 7200.0);
    daemon.client(&[]).get("/v1/cache").refused(401, "tenant's key");
}
