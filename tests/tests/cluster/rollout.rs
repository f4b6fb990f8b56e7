//! Replacing pods.

use serde_json::{Value, json};

use crate::harness::{Site, condition, items, under_load, until};

const MODEL: &str = "inferencemodels/smol";

#[test]
#[ignore = "needs a cluster"]
fn a_rollout_under_streaming_load_fails_no_request() {
    let site = Site::new("rollout");
    site.apply_model("smol", json!({}));
    let service = site.ready();
    let old = site.incarnations();
    under_load(&service, &[2, 160], || {
        site.patch("kvm/smol", json!({"spec": {"maxContext": 300}}));
        site.wait(MODEL, "Ready");
        until("the old pod to end", || items(&site.get("pods")).len(), |&count| count == 1);
    });
    assert_ne!(site.incarnations(), old);
    assert!(service.get("/v1/models").unwrap().contains("\"max_model_len\":300"));
    assert_eq!(site.events("Restarting"), [r#""Normal" "replacing the pods, because spec.maxContext changed""#]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_model_that_cannot_start_says_why_and_leaves_the_old_pod_serving() {
    let site = Site::new("stalls");
    site.apply_model("smol", json!({}));
    let (service, old) = (site.ready(), site.incarnations());
    let limit =
        |memory: &str| json!({"pod": {"resources": {"requests": {"memory": memory}, "limits": {"memory": memory}}}});
    let hog = json!([{"name": "copy", "image": "kvlodge:test", "command": ["kvlodge", "check", "-f", "/dev/zero"],
        "resources": {"limits": {"memory": "4Mi"}}}]);
    for (spec, cause) in [
        (json!({"source": {"path": null, "huggingFace": {"repo": "no/such"}}}), "the repository no/such was not found"),
        (limit("8Mi"), "does not fit the container's memory limit"),
        (json!({"source": {"path": "/absent"}}), "/absent"),
        (json!({"pod": {"initContainers": hog}}), "was OOM-killed"),
    ] {
        site.apply_model("smol", spec);
        let stall = || condition(&site.get(MODEL), "Stalled");
        until(cause, stall, |stall: &Value| stall["status"] == "True" && stall["message"].to_string().contains(cause));
        assert_eq!(condition(&site.get(MODEL), "Available")["status"], "True");
        assert_eq!(service.status(""), 200);
    }
    site.apply_model("smol", json!({}));
    site.ready();
    assert_eq!(site.incarnations(), old);
}

#[test]
#[ignore = "needs a cluster"]
fn a_switch_of_placement_that_finds_no_node_costs_one_pod_and_can_be_taken_back() {
    let site = Site::new("back");
    site.apply_model("smol", json!({"placement": "PerNode"}));
    site.ready();
    let (before, spec) = (site.incarnations(), site.get("daemonsets/smol")["spec"].clone());
    site.apply_model("smol", json!({"rollout": {"surgeTimeout": "1s"}, "pod": {"nodeSelector": {"no": "node"}}}));
    until(
        "an old pod to end",
        || site.get("daemonsets/smol")["status"].clone(),
        |status| status["currentNumberScheduled"] == before.len() - 1 && status["numberMisscheduled"] == 0,
    );
    let spared = site.incarnations();
    assert_eq!(spared.len(), before.len() - 1);

    site.apply_model("smol", json!({"placement": "PerNode"}));
    site.ready();
    assert_eq!(site.get("daemonsets/smol")["spec"], spec);
    let after = site.incarnations();
    assert!(after.len() == before.len() && spared.iter().all(|pod| after.contains(pod)), "{before:?}, then {after:?}");
}
