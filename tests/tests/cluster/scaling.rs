//! The number and the places of replicas.

use std::time::Duration;

use serde_json::json;

use crate::harness::{Site, items, read, under_load, until};

const MODEL: &str = "inferencemodels/smol";

#[test]
#[ignore = "needs a cluster"]
fn pressure_scales_a_model_up_and_idleness_scales_it_down() {
    let site = Site::new("autoscale");
    let autoscaling = json!({"maxReplicas": 3, "targetPressure": 0.8, "scaleDownDelay": "2s"});
    site.apply_model(
        "smol",
        json!({"kvCache": {"memory": "3Mi"}, "pressureWindow": "20s", "autoscaling": autoscaling}),
    );
    let service = site.ready();
    // Ten blocks of prompts for pools of eight.
    let round = || {
        for prompt in 0..10 {
            service.reused("", prompt, 16);
        }
        let pods = site.serving_pods();
        let status = &site.get(MODEL)["status"];
        let pressures = pods.iter().map(|pod| site.pod(pod, 8001).metric("kvlodge_cache_pressure", ""));
        (status["desiredReplicas"].as_u64().unwrap() as usize, pressures.collect::<Vec<_>>())
    };
    until("relief", round, |(desired, pressures)| {
        // A replica that has only just started shows too little, so together they must show the whole working set.
        let total: f64 = pressures.iter().sum();
        *desired > 1 && pressures.len() == *desired && total > 1.1 && total / (*desired as f64) < 0.8
    });
    let scale_up = &site.wait_event("ScaledUp")[0];
    assert!(scale_up.contains("from 1 to 2 replicas: cache pressure is"), "{scale_up}");
    let shown = || site.get(MODEL)["status"]["cachePressure"].as_f64().unwrap();
    until("the status to show it", shown, |&pressure| pressure < 0.8);

    until("one replica", || site.serving_pods().len(), |&count| count == 1);
    assert!(site.events("ScaledDown").iter().any(|note| note.contains("from 2 to 1 replicas: cache pressure is")));
    assert_eq!(site.get(MODEL)["metadata"]["generation"], 1, "the operator never writes a spec");
}

#[test]
#[ignore = "needs a cluster"]
fn kubectl_scale_an_hpa_and_a_new_placement_hold_and_fail_no_request() {
    let site = Site::new("scale");
    site.apply_model("smol", json!({}));
    under_load(&site.ready(), &[2], || {
        site.kubectl("scale kvm/smol --replicas=2");
        site.wait(MODEL, "Ready");
        std::thread::sleep(Duration::from_secs(3));
        let scale = site.get("inferencemodels/smol/scale");
        assert_eq!(scale["status"], json!({"replicas": 2, "selector": "kvlodge.dev/model=smol"}));
        assert_eq!(site.get("poddisruptionbudgets/smol")["spec"]["maxUnavailable"], 1);

        site.apply(read("examples/hpa.yaml").split_once("---").unwrap().1.replace("maxReplicas: 4", "maxReplicas: 1"));
        until("the HPA to act", || site.serving_pods().len(), |&count| count == 1);
        until("the budget to go", || site.get("poddisruptionbudgets/smol"), serde_json::Value::is_null);

        site.patch("kvm/smol", json!({"spec": {"placement": "PerNode"}}));
        site.wait(MODEL, "Ready");
        let nodes = site.nodes();
        let pods = until("the Deployment's pod to end", || site.get("pods"), |pods| items(pods).len() == nodes.len());
        assert!(nodes.iter().all(|node| items(&pods).iter().any(|pod| pod["spec"]["nodeName"] == *node)));
        assert!(site.get("deployments/smol").is_null());
    });
}
