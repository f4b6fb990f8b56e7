//! Builds the objects that a model owns. No client and no clock.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::{
    DaemonSet, DaemonSetSpec, DaemonSetUpdateStrategy, Deployment, DeploymentSpec, DeploymentStrategy,
    RollingUpdateDaemonSet, RollingUpdateDeployment,
};
use k8s_openapi::api::core::v1::{Secret, Service, ServicePort, ServiceSpec};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{Resource, ResourceExt};
use kvlodge_crds::resources::{InferenceModel, Placement, ROOT_SECRET_KEY};

use super::disruption::{DisruptionBudget, MOST_SCHEDULED};
use super::rollout::Plan;
use super::template::{ADMIN_PORT, HTTP_PORT};
use crate::cluster::{MANAGER, MODEL_LABEL};

pub const SETTINGS_KEY: &str = "settings";
/// Keeps a Deployment and a DaemonSet apart while one replaces the other behind the same Service.
pub const PLACEMENT_LABEL: &str = "kvlodge.dev/placement";
const REVISION_HISTORY: i32 = 2;

type Labels = BTreeMap<String, String>;

pub fn settings_name(model: &InferenceModel) -> String {
    format!("{}-settings", model.name_any())
}

pub fn peers_name(model: &InferenceModel) -> String {
    format!("{}-peers", model.name_any())
}

pub fn model_label(model: &InferenceModel) -> Labels {
    Labels::from([(MODEL_LABEL.into(), model.name_any())])
}

pub fn labels(model: &InferenceModel) -> Labels {
    let mut labels = model_label(model);
    labels.insert("app.kubernetes.io/name".into(), "kvlodge".into());
    labels.insert("app.kubernetes.io/instance".into(), model.name_any());
    labels.insert("app.kubernetes.io/managed-by".into(), MANAGER.into());
    labels
}

pub fn placement_label(model: &InferenceModel) -> &'static str {
    match model.spec.placement {
        Placement::Replicated => "Replicated",
        Placement::PerNode => "PerNode",
    }
}

/// Those by which the workload knows its pods.
pub fn pod_labels(model: &InferenceModel) -> Labels {
    let mut labels = model_label(model);
    labels.insert(PLACEMENT_LABEL.into(), placement_label(model).into());
    labels
}

pub fn selector(labels: Labels) -> LabelSelector {
    LabelSelector { match_labels: Some(labels), match_expressions: None }
}

fn metadata(model: &InferenceModel, name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        labels: Some(labels(model)),
        owner_references: model.controller_owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    }
}

pub fn settings_secret(model: &InferenceModel, encoded: Vec<u8>) -> Secret {
    secret(metadata(model, settings_name(model)), SETTINGS_KEY, encoded)
}

pub fn root_secret(model: &InferenceModel, value: String) -> Secret {
    secret(metadata(model, model.root_secret_name()), ROOT_SECRET_KEY, value.into())
}

fn secret(metadata: ObjectMeta, key: &str, value: Vec<u8>) -> Secret {
    Secret { metadata, data: Some([(key.into(), ByteString(value))].into()), ..Secret::default() }
}

/// The admin port is never part of it.
pub fn service(model: &InferenceModel) -> Service {
    let spec = ServiceSpec {
        type_: Some("ClusterIP".into()),
        selector: Some(model_label(model)),
        ports: Some(vec![ServicePort { app_protocol: Some("http".into()), ..service_port("http", HTTP_PORT) }]),
        ..ServiceSpec::default()
    };
    Service { metadata: metadata(model, model.name_any()), spec: Some(spec), status: None }
}

/// Lists starting and stopping pods too, since they hand blocks to each other.
pub fn peers_service(model: &InferenceModel) -> Service {
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        publish_not_ready_addresses: Some(true),
        selector: Some(model_label(model)),
        ports: Some(vec![service_port("admin", ADMIN_PORT)]),
        ..ServiceSpec::default()
    };
    Service { metadata: metadata(model, peers_name(model)), spec: Some(spec), status: None }
}

fn service_port(name: &str, number: u16) -> ServicePort {
    let target_port = Some(IntOrString::String(name.into()));
    ServicePort { name: Some(name.into()), port: number.into(), target_port, ..ServicePort::default() }
}

pub fn budget(model: &InferenceModel, budget: &DisruptionBudget) -> PodDisruptionBudget {
    let annotations = Some([(MOST_SCHEDULED.into(), budget.most_scheduled.to_string())].into());
    let spec = PodDisruptionBudgetSpec {
        selector: Some(selector(pod_labels(model))),
        max_unavailable: Some(IntOrString::Int(budget.max_unavailable)),
        min_available: None,
        unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
    };
    let metadata = ObjectMeta { annotations, ..metadata(model, model.name_any()) };
    PodDisruptionBudget { metadata, spec: Some(spec), status: None }
}

pub fn deployment(model: &InferenceModel, plan: &Plan, replicas: i32) -> Deployment {
    // With both limits, an old pod stops and no second one does until a new pod is ready.
    let limits = RollingUpdateDeployment {
        max_surge: Some(IntOrString::Int(1)),
        max_unavailable: Some(IntOrString::Int(plan.max_unavailable(replicas))),
    };
    let spec = DeploymentSpec {
        replicas: Some(replicas),
        paused: Some(false),
        strategy: Some(DeploymentStrategy { type_: Some("RollingUpdate".into()), rolling_update: Some(limits) }),
        selector: selector(pod_labels(model)),
        revision_history_limit: Some(REVISION_HISTORY),
        template: plan.template.clone(),
        ..DeploymentSpec::default()
    };
    Deployment { metadata: workload_metadata(model, plan), spec: Some(spec), status: None }
}

pub fn daemon_set(model: &InferenceModel, plan: &Plan, nodes: i32) -> DaemonSet {
    // A DaemonSet takes only one of the two limits.
    let limits = RollingUpdateDaemonSet {
        max_surge: Some(IntOrString::Int(if plan.stop_first { 0 } else { 1 })),
        max_unavailable: Some(IntOrString::Int(plan.max_unavailable(nodes))),
    };
    let strategy = DaemonSetUpdateStrategy { type_: Some("RollingUpdate".into()), rolling_update: Some(limits) };
    let spec = DaemonSetSpec {
        update_strategy: Some(strategy),
        selector: selector(pod_labels(model)),
        revision_history_limit: Some(REVISION_HISTORY),
        template: plan.template.clone(),
        ..DaemonSetSpec::default()
    };
    DaemonSet { metadata: workload_metadata(model, plan), spec: Some(spec), status: None }
}

fn workload_metadata(model: &InferenceModel, plan: &Plan) -> ObjectMeta {
    ObjectMeta { annotations: Some(plan.annotations.clone()), ..metadata(model, model.name_any()) }
}
