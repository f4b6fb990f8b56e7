//! Reads a Deployment and a DaemonSet alike.

use kube::ResourceExt;
use serde_json::Value;

use super::template::TEMPLATE_ANNOTATION;
use crate::cluster::Object;

pub struct Workload(pub Object);

/// The fingerprint that a pod template carries.
pub fn template_of(template: &Value) -> &str {
    template["metadata"]["annotations"][TEMPLATE_ANNOTATION].as_str().unwrap_or_default()
}

impl Workload {
    pub fn template(&self) -> &str {
        template_of(&self.0.data["spec"]["template"])
    }

    pub fn desired(&self) -> i32 {
        let data = &self.0.data;
        data["spec"]["replicas"].as_i64().or(data["status"]["desiredNumberScheduled"].as_i64()).unwrap_or(0) as i32
    }

    /// Whether its controller has seen its spec.
    pub fn is_observed(&self) -> bool {
        self.0.data["status"]["observedGeneration"].as_i64() >= self.0.metadata.generation
    }

    pub fn serves_fully(&self) -> bool {
        let wants_none = self.0.data["spec"]["replicas"] == 0;
        self.is_observed() && self.ready() >= self.desired() && (self.desired() > 0 || wants_none)
    }

    /// Why the API server refuses its pods, as for a quota or a Pod Security level.
    pub fn refusal(&self) -> Option<&str> {
        let mut conditions = self.0.data["status"]["conditions"].as_array()?.iter();
        conditions.find(|found| found["type"] == "ReplicaFailure" && found["status"] == "True")?["message"].as_str()
    }

    pub fn ready(&self) -> i32 {
        let status = &self.0.data["status"];
        status["readyReplicas"].as_i64().or(status["numberReady"].as_i64()).unwrap_or(0) as i32
    }

    pub fn mark(&self, name: &str) -> Option<&str> {
        self.0.annotations().get(name).map(String::as_str)
    }
}
