//! Lets one model at a time take a new default image, so that a bad one stops at the first.

use std::sync::Arc;

use kube::ResourceExt;
use parking_lot::Mutex;

use crate::cluster::{Cluster, Kind, Object};
use crate::conditions::{self, UNSCHEDULABLE};

/// Present on the one workload that is taking a new default image.
pub const UPGRADING: &str = "kvlodge.dev/upgrading";
/// Seconds that the watch is given to show a new [`UPGRADING`] annotation.
const WATCH_LAG: i64 = 5;

/// When it was last taken.
#[derive(Default)]
pub struct UpgradeTurn(Mutex<i64>);

impl UpgradeTurn {
    pub(super) fn take(&self, clusters: &[Arc<Cluster>], now: i64) -> bool {
        let mut last_taken = self.0.lock();
        let is_free = now - *last_taken >= WATCH_LAG && upgrading_model(clusters).is_none();
        if is_free {
            *last_taken = now;
        }
        is_free
    }
}

/// The model that has the turn. A workload that has outlived its model has none.
pub fn upgrading_model(clusters: &[Arc<Cluster>]) -> Option<Object> {
    clusters.iter().find_map(|cluster| {
        let stores = [Kind::Deployment, Kind::DaemonSet].map(|kind| cluster.store(kind));
        let mut upgrading =
            stores.iter().flat_map(|store| store.state_filter(|found| found.annotations().contains_key(UPGRADING)));
        upgrading.find_map(|workload| cluster.get(Kind::InferenceModel, &workload.namespace()?, &workload.name_any()))
    })
}

/// What to tell a model that waits for its turn, if the one that has it makes no progress.
pub fn held_back(clusters: &[Arc<Cluster>]) -> Option<String> {
    let model = upgrading_model(clusters)?;
    let reason = conditions::of_object(&model, "Ready")?["reason"].as_str()?;
    let is_stuck = reason == UNSCHEDULABLE || conditions::holds(&model, "Stalled");
    let name = format!("{}/{}", model.namespace()?, model.name_any());
    is_stuck.then(|| format!("the new default image waits for the model {name}, which is not ready: {reason}"))
}
