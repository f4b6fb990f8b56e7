//! Replicas behind a plain Service, acting as one cache.

use std::collections::BTreeMap;

use serde_json::json;

use crate::harness::{Site, items, name_of, until};

const CONVERSATIONS: u32 = 9;
const TURN_TOKENS: u32 = 32;

#[test]
#[ignore = "needs a cluster"]
fn three_replicas_reuse_as_one_pool_and_the_least_used_goes_first() {
    let site = Site::new("peers");
    site.apply_model("smol", json!({"replicas": 3, "kvCache": {"memory": "24Mi"}}));
    let service = site.ready();
    let pods = site.serving_pods();
    let peers = || pods.iter().map(|pod| site.pod(pod, 8001).metric("kvlodge_peers", "")).collect::<Vec<_>>();
    until("the replicas to find each other", peers, |peers| *peers == [2.0; 3]);

    let computed = || pods.iter().map(|pod| site.pod(pod, 8001).metric("kvlodge_generated_tokens_total", ""));
    let before: Vec<_> = computed().collect();
    let turns = (1..=3).flat_map(|turn| (0..CONVERSATIONS).map(move |conversation| (conversation, turn)));
    let reused: u64 = turns.map(|(conversation, turn)| service.reused("", conversation, turn * TURN_TOKENS)).sum();
    let with_one_pool = f64::from(CONVERSATIONS * (1 + 2) * TURN_TOKENS);
    let shares: Vec<_> = computed().zip(before).map(|(after, before)| after - before).collect();
    println!("reused {reused} of {with_one_pool} tokens, and the replicas ran {shares:?} requests");
    assert!(reused as f64 >= 0.9 * with_one_pool);
    assert!(shares.iter().all(|&share| share <= 1.5 * f64::from(CONVERSATIONS)));

    site.kubectl("scale kvm/smol --replicas=2");
    let cost = |pod: &serde_json::Value| {
        pod["metadata"]["annotations"]["controller.kubernetes.io/pod-deletion-cost"].as_str()?.parse::<u64>().ok()
    };
    let look = || {
        let stops = |pod: &serde_json::Value| pod["metadata"]["deletionTimestamp"].is_string();
        let pods = site.get("pods");
        items(&pods).iter().map(|pod| (name_of(pod).to_owned(), (stops(pod), cost(pod)))).collect::<BTreeMap<_, _>>()
    };
    let seen = until("a pod to stop", look, |pods| pods.values().any(|(stops, _)| *stops));
    let least = seen.values().map(|(_, cost)| cost.unwrap()).min();
    assert!(seen.values().any(|&pod| pod == (true, least)) && seen.values().any(|pod| pod.1 > Some(0)), "{seen:?}");
}

#[test]
#[ignore = "needs a cluster"]
fn a_rollout_keeps_the_cache_warm() {
    let site = Site::new("warm");
    site.apply_model("smol", json!({"kvCache": {"spill": {"path": "/spill", "size": "16Mi"}}}));
    let service = site.ready();
    let reused = || (0..3).map(|prompt| service.reused("", prompt, 70)).sum::<u64>();
    let (cold, warm, old) = (reused(), reused(), site.incarnations());
    site.kubectl("rollout restart deployment/smol");
    let replaced = || (items(&site.get("pods")).len(), site.incarnations());
    until("only a new pod", replaced, |(count, serving)| *count == 1 && serving.len() == 1 && *serving != old);
    let after = reused();
    println!("{after} of {warm} tokens are still warm");
    assert!(cold == 0 && warm == 3 * 69 && after * 100 >= warm * 80);
}
