//! During a switch of placement, takes one pod away from the old workload. No client and no clock.

use kube::ResourceExt;
use kvlodge_crds::resources::{InferenceModel, Placement};
use serde_json::{Value, json};

use super::replicas::Replica;

/// What to do with the old workload.
#[derive(Debug, PartialEq)]
pub enum Shrink {
    /// This merge patch makes the old workload stop `pod`. Applying it again stops no other.
    ByOne { pod: String, patch: Value },
    /// No other old pod serves, so the old workload goes.
    Delete,
}

/// An old pod whose place a new one may be waiting for. One that does not serve comes first.
pub fn pod_in_the_way<'a>(model: &InferenceModel, replicas: &'a [Replica]) -> Option<&'a Replica> {
    let (new, old): (Vec<_>, Vec<_>) = replicas.iter().partition(|replica| replica.has_placement_of(model));
    let is_wanted = |node: &str| match model.spec.placement {
        Placement::Replicated => true,
        Placement::PerNode => new.iter().any(|new| new.unschedulable().is_some() && meant_for(new) == Some(node)),
    };
    old.into_iter().filter(|old| old.node().is_some_and(is_wanted)).min_by_key(|old| old.is_ready())
}

/// Leaves the old workload only its other pods that serve, since a pending one would take the freed place.
pub fn without(pod_in_the_way: &Replica, model: &InferenceModel, replicas: &[Replica]) -> Shrink {
    let pod = pod_in_the_way.pod.name_any();
    let stays = |other: &&Replica| !other.has_placement_of(model) && other.is_ready() && other.pod.name_any() != pod;
    let nodes: Vec<_> = replicas.iter().filter(stays).filter_map(Replica::node).collect();
    let spec = match model.spec.placement {
        _ if nodes.is_empty() => return Shrink::Delete,
        Placement::PerNode => json!({"replicas": nodes.len()}),
        // A DaemonSet has no count. It leaves the nodes that it stops matching, and `OnDelete` spares the other pods.
        Placement::Replicated => {
            let term = |node| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
            let terms: Vec<_> = nodes.into_iter().map(term).collect();
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            json!({"updateStrategy": {"type": "OnDelete"}, "template": {"spec": {"affinity": {"nodeAffinity": required}}}})
        }
    };
    Shrink::ByOne { pod, patch: json!({"spec": spec}) }
}

/// The node that a DaemonSet made this pod for.
fn meant_for(replica: &Replica) -> Option<&str> {
    let affinity = replica.pod.spec.as_ref()?.affinity.as_ref()?.node_affinity.as_ref()?;
    let term = affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms.first()?;
    Some(term.match_fields.as_ref()?.first()?.values.as_ref()?.first()?)
}
