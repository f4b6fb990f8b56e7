//! Scheduling and replacing pods that each need a whole GPU. To the scheduler, a GPU is only a number on a node.

use serde_json::{Value, json};

use crate::harness::{Site, condition, items, name_of, under_load, until};

const MODEL: &str = "inferencemodels/smol";
const GPU: &str = "nvidia.com/gpu";

/// Gives each node one of a resource, and returns the limits that ask for it.
fn advertise(site: &Site, nodes: &[String], resource: &str) -> Value {
    let one = json!({resource: "1"});
    for node in nodes {
        site.patch(
            &format!("node/{node} --subresource=status"),
            json!({"status": {"capacity": one, "allocatable": one}}),
        );
    }
    one
}

/// Four replicas on two GPUs, as after a scale-up for which no node came.
fn outgrow_the_gpus(site: &Site, resource: &str) {
    let pod = json!({"resources": {"limits": advertise(site, &site.nodes()[..2], resource)}});
    let rollout = json!({"surgeTimeout": "3s"});
    site.apply_model("smol", json!({"replicas": 4, "pressureWindow": "1s", "rollout": rollout, "pod": pod}));
    until("two replicas to serve", || site.serving_pods().len(), |&count| count == 2);
}

#[test]
#[ignore = "needs a cluster"]
fn replicas_past_the_gpus_are_reported_and_block_no_drain() {
    let site = Site::new("drain");
    outgrow_the_gpus(&site, "example.com/drained-gpu");
    let name = name_of(&site.serving_pods()[0]).to_owned();
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    let evict = format!("create --raw /api/v1/namespaces/{}/pods/{name}/eviction?dryRun=All -f-", site.namespace);
    until("an eviction to be allowed", || site.try_kubectl(&evict, &eviction.to_string()), Result::is_ok).unwrap();
    let allowed = || site.get("poddisruptionbudgets/smol")["status"]["disruptionsAllowed"].clone();
    until("one disruption to be allowed, and no second", allowed, |allowed| *allowed == 1);
    let warning = &site.wait_event("Unschedulable")[0];
    assert!(
        warning.starts_with("\"Warning\"") && warning.contains("Insufficient example.com/drained-gpu"),
        "{warning}"
    );
}

#[test]
#[ignore = "needs a cluster"]
fn replicas_past_the_gpus_do_not_stop_a_scale_down() {
    let site = Site::new("shrink");
    outgrow_the_gpus(&site, "example.com/idle-gpu");
    site.patch("kvm/smol", json!({"spec": {"autoscaling": {"scaleDownDelay": "1s"}}}));
    until("one replica", || site.get(MODEL)["status"]["replicas"].clone(), |replicas| *replicas == 1);
    assert!(site.events("ScaledDown").concat().contains("from 4 to 2 replicas: 2 cannot start"));
}

#[test]
#[ignore = "needs a cluster"]
fn replicas_past_the_gpus_do_not_stop_a_rollout() {
    let site = Site::new("crowded");
    outgrow_the_gpus(&site, "example.com/busy-gpu");
    let old = site.incarnations();
    site.patch("kvm/smol", json!({"spec": {"maxContext": 300}}));
    let serving = || {
        let serving = site.incarnations();
        assert!(!serving.is_empty(), "both old pods stopped at once");
        serving
    };
    until("two new pods", serving, |pods| pods.len() == 2 && pods.iter().all(|pod| !old.contains(pod)));
}

#[test]
#[ignore = "needs a cluster"]
fn a_cuda_model_gets_one_pod_to_a_gpu_with_the_cuda_image_toleration_and_runtime_class() {
    // The test image under its full name.
    let values = ["daemon.cudaImage.repository=docker.io/library/kvlodge", "daemon.cudaImage.tag=test"];
    let site = Site::alone("cuda", &[values[0], values[1], "daemon.cudaRuntimeClassName=fake-nvidia"]);
    let metadata = json!({"name": "fake-nvidia"});
    site.apply(
        json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": metadata, "handler": "runc"}),
    );
    let nodes = site.nodes();
    let one_gpu = advertise(&site, &nodes, GPU);
    let taint = format!("taint nodes {} {GPU}:NoSchedule", nodes.join(" "));
    let _untaint = site.afterwards(format!("{taint}-"));
    site.kubectl(&taint);

    site.apply_model("smol", json!({"device": "cuda", "replicas": nodes.len() + 1}));
    site.apply_model("on-cpu", json!({}));
    let verdict = |pod: &Value| {
        let scheduled = pod["status"]["conditions"].as_array()?.iter().find(|it| it["type"] == "PodScheduled")?;
        pod["spec"]["nodeName"].as_str().or(scheduled["message"].as_str()).map(String::from)
    };
    let judged = |model: &str, count: usize| {
        let pods = || items(&site.get(&format!("pods?labelSelector=kvlodge.dev/model={model}"))).to_vec();
        until("the scheduler's verdicts", pods, |pods| pods.iter().filter_map(verdict).count() == count)
    };
    let pods = judged("smol", nodes.len() + 1);
    let (mut placed, refused): (Vec<_>, Vec<_>) = pods.iter().filter_map(verdict).partition(|it| nodes.contains(it));
    placed.sort();
    assert_eq!(placed, nodes);
    assert!(refused[0].contains("Insufficient nvidia.com/gpu"), "{refused:?}");
    for spec in pods.iter().map(|pod| &pod["spec"]) {
        assert_eq!(spec["containers"][0]["image"], "docker.io/library/kvlodge:test");
        assert_eq!(spec["containers"][0]["resources"]["limits"][GPU], one_gpu[GPU]);
        assert_eq!(spec["runtimeClassName"], "fake-nvidia");
        assert_eq!(spec["tolerations"][0], json!({"key": GPU, "operator": "Exists", "effect": "NoSchedule"}));
    }

    let on_cpu = &judged("on-cpu", 1)[0];
    assert!(verdict(on_cpu).unwrap().contains("untolerated taint"), "{on_cpu}");
    assert_eq!(on_cpu["spec"]["containers"][0]["image"], "kvlodge:test");
    assert!(on_cpu["spec"]["runtimeClassName"].is_null());

    // The container runs, finds no way to a GPU, and says so.
    let stall = || condition(&site.get(MODEL), "Stalled");
    let names_cuda = |stall: &Value| stall["message"].to_string().to_lowercase().contains("cuda");
    assert!(until("the daemon's last words", stall, names_cuda)["message"].to_string().contains("exited with code 1"));
}

#[test]
#[ignore = "needs a cluster"]
fn a_rollout_on_a_single_gpu_completes() {
    let site = Site::new("one-gpu");
    let gpu = advertise(&site, &site.nodes()[..1], "example.com/fake-gpu");
    site.apply_model("smol", json!({"rollout": {"surgeTimeout": "3s"}, "pod": {"resources": {"limits": gpu}}}));
    site.ready();

    site.patch("kvm/smol", json!({"spec": {"maxContext": 300}}));
    assert!(site.wait_event("SurgeTimedOut")[0].contains("this is an outage"));
    assert!(site.ready().get("/v1/models").unwrap().contains("\"max_model_len\":300"));
    let limits = || site.get("deployments/smol")["spec"]["strategy"]["rollingUpdate"].clone();
    until("the next rollout to surge again", limits, |limits| limits["maxUnavailable"] == 0);
}

#[test]
#[ignore = "needs a cluster"]
fn a_switch_of_placement_with_no_spare_gpu_fails_no_request() {
    let site = Site::new("full");
    let nodes = site.nodes();
    let pod = json!({"resources": {"limits": advertise(&site, &nodes, "example.com/other-gpu")}});
    site.apply_model("smol", json!({"replicas": nodes.len(), "rollout": {"surgeTimeout": "1s"}, "pod": pod}));
    under_load(&site.ready(), &[2], || {
        for (placement, old) in [("PerNode", "deployments/smol"), ("Replicated", "daemonsets/smol")] {
            site.patch("kvm/smol", json!({"spec": {"placement": placement}}));
            site.wait(MODEL, "Ready");
            assert!(site.get(old).is_null());
        }
    });
    let warnings = site.events("SurgeTimedOut");
    assert!(warnings.len() == 2 && !warnings.concat().contains("outage"), "{warnings:?}");
}
