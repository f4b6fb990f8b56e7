//! From `kubectl apply` to two tenants' answers, and back to nothing.

use serde_json::{Value, json};

use crate::harness::{ACME, GLOBEX, Site, commit, items, read, until};

#[test]
#[ignore = "needs a cluster"]
fn the_example_serves_two_tenants_from_the_hub() {
    let site = Site::new("serving");
    site.kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce=restricted", site.namespace));
    // 34 blocks, of which acme is guaranteed 8 and globex may have 30.
    site.apply(read("examples/two-tenants.yaml").replace("512Mi", "12Mi"));
    let service = site.ready();
    assert_eq!(site.wait("cachepolicies/teams", "Ready")["message"], "1 of 1 replicas enforce it");
    assert_eq!(site.get("inferencemodels/smol")["status"]["resolvedRevision"], commit());
    let row = site.kubectl("get kvm --no-headers");
    assert_eq!(row.split_whitespace().take(5).collect::<Vec<_>>(), ["smol", "True", "Serving", "1", "1"]);

    let messages = json!([{"role": "user", "content": "What is the capital of France?"}]);
    let question = json!({"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 10});
    let answer: Value = service.post(GLOBEX, "/v1/chat/completions", &question).unwrap().json().unwrap();
    assert!(answer["choices"][0]["message"]["content"].to_string().contains("Paris"), "{answer}");
    assert_eq!(service.status("not-a-key"), 401);
    assert!(service.get("/metrics").is_err());

    assert_eq!(service.reused(ACME, 0, 112), 0);
    assert_eq!(service.reused(ACME, 0, 112), 111);
    assert_eq!(service.reused(GLOBEX, 0, 112), 0);
    // The flood is 32 blocks, and 27 are not acme's.
    for (prompt, tokens) in [(1, 400), (3, 64), (4, 48)] {
        service.reused(GLOBEX, prompt, tokens);
    }
    let admin = site.pod(&site.serving_pods()[0], 8001);
    assert!(admin.metric("kvlodge_evicted_blocks_total", "globex") >= 10.0);
    assert_eq!(service.reused(ACME, 0, 112), 111);

    site.kubectl("delete kvm smol");
    let left = || ["secrets", "services", "deployments", "pods"].map(|kind| items(&site.get(kind)).len());
    until("all but the user's Secret to go", left, |left| *left == [1, 0, 0, 0]);
}
