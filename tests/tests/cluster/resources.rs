//! What pods request.

use serde_json::json;

use crate::harness::Site;

#[test]
#[ignore = "needs a cluster"]
fn only_a_new_workload_gets_the_default_cpu_request() {
    let site = Site::new("cpu");
    let cpu_request = |name: &str| {
        site.wait(&format!("inferencemodels/{name}"), "Ready");
        let deployment = site.get(&format!("deployments/{name}"));
        deployment["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]["cpu"].clone()
    };
    for name in ["new", "old"] {
        site.apply_model(name, json!({"replicas": 0}));
        assert_eq!(cpu_request(name), "10m");
    }
    // As an operator without the default made it.
    site.kubectl("annotate deployment/old kvlodge.dev/default-cpu-request-");
    for name in ["new", "old"] {
        site.patch(&format!("kvm/{name}"), json!({"spec": {"pod": {"resources": null}}}));
    }
    assert_eq!(["new", "old"].map(cpu_request), [json!("1"), json!(null)]);
}
