//! The objects that a model owns, and those that it does not.

use serde_json::json;

use crate::harness::{Site, until};

#[test]
#[ignore = "needs a cluster"]
fn deleted_and_altered_objects_come_back() {
    let site = Site::new("repair");
    site.apply_policy();
    site.apply_model("smol", json!({"cachePolicyRef": {"name": "teams"}}));
    site.ready();
    let settings = site.get("secrets/smol-settings")["data"].clone();
    for path in ["services/smol", "secrets/smol-settings", "deployments/smol"] {
        let uid = site.get(path)["metadata"]["uid"].clone();
        site.kubectl(&format!("delete {path} --wait=false"));
        until(path, || site.get(path)["metadata"]["uid"].clone(), |new| new.is_string() && *new != uid);
    }
    assert_eq!(site.get("secrets/smol-settings")["data"], settings);

    for (path, patch) in [
        ("services/smol", json!({"spec": {"selector": {"more": "x"}, "ports": [{"name": "http", "port": 9}]}})),
        ("deployments/smol", json!({"spec": {"replicas": 0, "minReadySeconds": 99}})),
        ("secrets/smol-settings", json!({"data": {"settings": "eA==", "more": "eA=="}})),
    ] {
        let content = || ["spec", "data"].map(|part| site.get(path)[part].clone());
        let before = content();
        site.patch(path, patch);
        until(&format!("{path} to be as before"), content, |after| *after == before);
    }
    assert_eq!(site.ready().status(crate::harness::ACME), 200);
}

#[test]
#[ignore = "needs a cluster"]
fn objects_of_others_are_neither_adopted_nor_overwritten() {
    let site = Site::new("others");
    site.kubectl("create service clusterip smol --tcp=80");
    site.kubectl("create secret generic smol-root --from-literal=secret=my-own");
    let theirs = || ["services/smol", "secrets/smol-root"].map(|path| site.get(path));
    let before = theirs();
    site.apply_model("smol", json!({"replicas": 0}));
    assert_eq!(site.wait("inferencemodels/smol", "Stalled")["reason"], "NameTaken");
    assert_eq!(theirs(), before);

    site.kubectl("delete service smol");
    site.wait("inferencemodels/smol", "Ready");
    site.kubectl("delete kvm smol");
    until("the model's Secret to go", || site.get("secrets/smol-settings"), serde_json::Value::is_null);
    assert_eq!(site.get("secrets/smol-root"), before[1]);
}
