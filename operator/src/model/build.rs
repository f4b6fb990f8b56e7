//! Builds the objects that a model owns. No client and no clock.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use kube::{Resource, ResourceExt};
use kvlodge_crds::resources::{InferenceModel, Placement};
use serde_json::{Value, json};

use super::disruption::{DisruptionBudget, MOST_SCHEDULED};
use super::rollout::Plan;
use super::template::{ADMIN_PORT, HTTP_PORT};
use crate::cluster::{Kind, MANAGER, MODEL_LABEL, drop_nulls};

pub const SETTINGS_KEY: &str = "settings";
/// Keeps a Deployment and a DaemonSet apart while one replaces the other behind the same Service.
pub const PLACEMENT_LABEL: &str = "kvlodge.dev/placement";

pub fn settings_name(model: &InferenceModel) -> String {
    format!("{}-settings", model.name_any())
}

pub fn peers_name(model: &InferenceModel) -> String {
    format!("{}-peers", model.name_any())
}

pub fn labels(model: &InferenceModel) -> Value {
    json!({
        MODEL_LABEL: model.name_any(),
        "app.kubernetes.io/name": "kvlodge",
        "app.kubernetes.io/instance": model.name_any(),
        "app.kubernetes.io/managed-by": MANAGER,
    })
}

pub fn pod_selector(model: &InferenceModel) -> Value {
    json!({MODEL_LABEL: model.name_any(), PLACEMENT_LABEL: model.spec.placement})
}

/// Completes `content` with its type, name, labels and owner.
pub fn owned_by(model: &InferenceModel, kind: Kind, name: &str, mut content: Value) -> Value {
    let resource = kind.resource();
    content["apiVersion"] = resource.api_version.into();
    content["kind"] = resource.kind.into();
    content["metadata"] = json!({
        "name": name,
        "labels": labels(model),
        "annotations": content["metadata"]["annotations"],
        "ownerReferences": [model.controller_owner_ref(&())],
    });
    drop_nulls(&mut content);
    content
}

pub fn settings_secret(encoded: &[u8]) -> Value {
    json!({"data": {SETTINGS_KEY: STANDARD.encode(encoded)}})
}

/// The admin port is never part of it.
pub fn service(model: &InferenceModel) -> Value {
    json!({"spec": {
        "type": "ClusterIP",
        "selector": {MODEL_LABEL: model.name_any()},
        "ports": [{"name": "http", "port": HTTP_PORT, "targetPort": "http", "appProtocol": "http"}],
    }})
}

/// Lists starting and stopping pods too, since they hand blocks to each other.
pub fn peers_service(model: &InferenceModel) -> Value {
    json!({"spec": {
        "clusterIP": "None",
        "publishNotReadyAddresses": true,
        "selector": {MODEL_LABEL: model.name_any()},
        "ports": [{"name": "admin", "port": ADMIN_PORT, "targetPort": "admin"}],
    }})
}

pub fn budget(model: &InferenceModel, budget: &DisruptionBudget) -> Value {
    json!({
        "metadata": {"annotations": {MOST_SCHEDULED: budget.most_scheduled.to_string()}},
        "spec": {
            "selector": {"matchLabels": pod_selector(model)},
            "maxUnavailable": budget.max_unavailable,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    })
}

pub fn workload(model: &InferenceModel, plan: &Plan, replicas: i32) -> Value {
    let strategy = |surge: bool| {
        let limits = json!({"maxSurge": u8::from(surge), "maxUnavailable": plan.max_unavailable(replicas)});
        json!({"type": "RollingUpdate", "rollingUpdate": limits})
    };
    let mut spec = match model.spec.placement {
        // With both limits, an old pod stops and no second one does until a new pod is ready.
        Placement::Replicated => json!({"replicas": replicas, "paused": false, "strategy": strategy(true)}),
        // A DaemonSet takes only one of the two limits.
        Placement::PerNode => json!({"updateStrategy": strategy(!plan.stop_first)}),
    };
    spec["selector"] = json!({"matchLabels": pod_selector(model)});
    spec["revisionHistoryLimit"] = 2.into();
    spec["template"] = plan.template.clone();
    json!({"metadata": {"annotations": plan.annotations}, "spec": spec})
}
