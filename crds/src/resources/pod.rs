//! What a user can add to a model's pods.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Affinity, Container, EnvFromSource, EnvVar, LocalObjectReference, PodSecurityContext, ResourceRequirements,
    SecurityContext, Toleration, TopologySpreadConstraint, Volume, VolumeMount,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodOptions {
    /// The daemon's image. Default: the chart's `daemon.image`, or `daemon.cudaImage` on `cuda`.
    pub image: Option<String>,
    /// The container's resources. Without a memory request or limit, a CPU pod requests the pool plus 2Gi, and a CUDA
    /// pod 4Gi. Without a CPU request or limit, the CPU pods of a new workload request one CPU.
    pub resources: Option<ResourceRequirements>,
    /// More volumes.
    pub volumes: Option<Vec<Volume>>,
    /// More mounts. One at `/var/cache/kvlodge` keeps downloads between pods.
    pub volume_mounts: Option<Vec<VolumeMount>>,
    /// More environment variables, such as `HF_ENDPOINT` or `HTTPS_PROXY`.
    pub env: Option<Vec<EnvVar>>,
    /// More sources of environment variables.
    pub env_from: Option<Vec<EnvFromSource>>,
    /// Containers that run first, for example to copy weights from a bucket.
    pub init_containers: Option<Vec<Container>>,
    /// More labels.
    pub labels: Option<BTreeMap<String, String>>,
    /// More annotations.
    pub annotations: Option<BTreeMap<String, String>>,
    /// The labels that a node must have.
    pub node_selector: Option<BTreeMap<String, String>>,
    /// More tolerations. A CUDA pod always tolerates `nvidia.com/gpu`.
    pub tolerations: Option<Vec<Toleration>>,
    /// Scheduling rules.
    pub affinity: Option<Affinity>,
    /// Replaces the default, which prefers an even spread over nodes.
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
    /// The pods' service account. Its token is not mounted.
    pub service_account_name: Option<String>,
    /// More Secrets for pulling images.
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
    /// Laid over the default: user and group 65532, and the runtime's seccomp profile.
    pub security_context: Option<PodSecurityContext>,
    /// Laid over the default: a read-only root, no capabilities and no privilege escalation.
    pub container_security_context: Option<SecurityContext>,
    /// The pods' priority class.
    pub priority_class_name: Option<String>,
    /// The pods' runtime class. Default: on `cuda`, the chart's `daemon.cudaRuntimeClassName`.
    pub runtime_class_name: Option<String>,
    /// How long a stopping pod may take to finish its requests. Default: 600.
    #[schemars(range(min = 0))]
    pub termination_grace_period_seconds: Option<i64>,
}
