//! Edits of a policy and its Secrets, on two running replicas.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{ACME, GLOBEX, Site, until};

const POLICY: &str = "cachepolicies/teams";
const BLOCK_BYTES: f64 = 16.0 * 23_040.0;

#[test]
#[ignore = "needs a cluster"]
fn keys_salts_and_budgets_change_with_no_restart() {
    let site = Site::new("edits");
    site.apply_policy();
    let routing = json!({"forwarding": "Disabled"});
    site.apply_model("smol", json!({"replicas": 2, "cachePolicyRef": {"name": "teams"}, "routing": routing}));
    site.ready();
    let (pods, incarnations) = (site.serving_pods(), site.incarnations());
    let (replicas, admin) = ([0, 1].map(|index| site.pod(&pods[index], 8000)), site.pod(&pods[0], 8001));
    let first = &replicas[0];
    let set_keys = |tenant: &str, keys: &str| site.patch("secret/keys", json!({"stringData": {tenant: keys}}));
    let gets = |key: &str, status: u16| {
        until(
            &format!("{key} to get {status}"),
            || replicas.each_ref().map(|it| it.status(key)),
            |it| *it == [status; 2],
        )
    };
    let edit = |path: &str, value: serde_json::Value| {
        let patch = json!([{"op": "add", "path": format!("/spec/tenants/{path}"), "value": value}]);
        site.kubectl(&format!("patch kvp teams --type=json -p {patch}"));
    };
    assert_eq!((first.reused(ACME, 0, 32), first.reused(GLOBEX, 0, 96)), (0, 0));

    set_keys("acme", &format!("{ACME}\nnew-key\n"));
    gets("new-key", 200);
    gets(ACME, 200);
    let nudge = || site.serving_pods()[0]["metadata"]["annotations"]["kvlodge.dev/settings"].clone();
    let (nudged, revoked) = (nudge(), Instant::now());
    set_keys("acme", "new-key");
    gets(ACME, 401);
    println!("a revoked key failed everywhere after {:.1?}", revoked.elapsed());
    assert!(revoked.elapsed() < Duration::from_secs(15), "{:?}", revoked.elapsed());
    assert_ne!(nudge(), nudged, "without it, a kubelet with the default sync period takes a minute");
    assert_eq!(first.reused("new-key", 0, 32), 31, "a new key keeps the cache");

    // Nothing waits after Ready, which must mean that both replicas enforce the edit.
    replicas[1].reused("new-key", 0, 32);
    edit("0/salt", json!({"generation": 2}));
    assert_eq!(site.wait(POLICY, "Ready")["message"], "2 of 2 replicas enforce it");
    assert_eq!(replicas.each_ref().map(|replica| replica.reused("new-key", 0, 32)), [0, 0]);
    assert_eq!(first.reused(GLOBEX, 0, 96), 95, "the other tenant stays warm");

    edit("0/weight", 3.into());
    site.patch("kvm/smol", json!({"spec": {"scheduling": {"interTokenTarget": "50ms"}}}));
    site.wait("inferencemodels/smol", "Ready");
    assert_eq!(site.wait(POLICY, "Ready")["message"], "2 of 2 replicas enforce it");

    edit("0/memory/guaranteed", "50%".into());
    site.wait(POLICY, "Ready");
    let warnings = site.wait_event("LargestRequestShrank");
    assert!(warnings[0].starts_with("\"Warning\"") && warnings[0].contains("globex from 416 to 272"), "{warnings:?}");

    let held = || admin.metric("kvlodge_cache_bytes", "globex") / BLOCK_BYTES;
    assert_eq!(held(), 6.0);
    edit("1/memory/limit", "10%".into());
    site.wait(POLICY, "Ready");
    until("eviction down to the limit", held, |&blocks| blocks == 3.0);

    // The operator sees that this is invalid. Only a replica sees it of a prefix that is longer than the pool.
    edit("0/memory/guaranteed", "1Gi".into());
    assert!(site.wait(POLICY, "Stalled")["message"].to_string().contains("the guarantees add up to"));
    set_keys("globex", "other-key");
    gets(GLOBEX, 401);
    gets("new-key", 200);
    site.patch("kvp/teams", json!({"spec": {"sharedPrefixes": [{"name": "long", "text": "word ".repeat(600)}]}}));
    edit("0/memory/guaranteed", "50%".into());
    assert_eq!(site.wait(POLICY, "Stalled")["reason"], "InvalidForModel");
    assert_eq!(first.reused("new-key", 0, 32), 31, "the last valid policy is in force");

    site.patch("kvp/teams", json!({"spec": {"sharedPrefixes": null}}));
    site.patch("secret/keys", json!({"data": {"acme": null}}));
    assert!(site.wait(POLICY, "Degraded")["message"].to_string().contains("tenant acme is locked out"));
    gets("other-key", 200);
    gets("new-key", 401);

    site.patch("kvm/smol", json!({"spec": {"adapters": [{"name": "legal", "source": {"path": "/absent"}}]}}));
    let model = || site.wait("inferencemodels/smol", "Degraded")["message"].to_string();
    until("the broken adapter to be named", model, |message| message.contains("adapter legal is broken"));
    assert_eq!((site.incarnations(), site.events("Restarting")), (incarnations, vec![]));
}
