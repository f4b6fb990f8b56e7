//! Decides when and how pods are replaced. Its state is in the workload's annotations, so a new leader carries on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;
use kvlodge_crds::resources::{InferenceModel, Placement};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::replicas::Replica;
use super::scaling::seconds;
use super::switch::{self, GiveWay};
use super::template::{DEFAULT_IMAGE_PART, Template};
use super::workload::{Workload, template_of};
use crate::cluster::{Cluster, Event, Kind};

const PARTS: &str = "kvlodge.dev/template-parts";
/// Present while old pods stop before new ones start.
const STOP_FIRST: &str = "kvlodge.dev/stop-first";
/// The fewest pods that must serve while those of the other placement stop to make room.
const SERVING_FLOOR: &str = "kvlodge.dev/serving-floor";
/// Present on the one workload that is taking a new default image.
const UPGRADING: &str = "kvlodge.dev/upgrading";
const DEFAULT_SURGE_TIMEOUT: i64 = 15 * 60;
/// Seconds that the watch is given to show a new [`UPGRADING`] mark.
const WATCH_LAG: i64 = 5;

pub struct Situation<'a> {
    pub model: &'a InferenceModel,
    pub live: Option<&'a Workload>,
    /// Whether the other placement's workload still exists.
    pub retiring: bool,
    pub replicas: &'a [Replica],
    pub now: i64,
}

#[derive(Default)]
pub struct Plan {
    pub template: Value,
    pub annotations: BTreeMap<String, String>,
    pub stop_first: bool,
    /// Set when a pod of the other placement holds what a new one needs.
    pub give_way: Option<GiveWay>,
    pub events: Vec<Event>,
}

/// Lets one model at a time take a new default image, so that a bad one stops at the first.
#[derive(Default)]
pub struct UpgradeTurn(Mutex<i64>);

impl UpgradeTurn {
    pub(super) fn take(&self, clusters: &[Arc<Cluster>], now: i64) -> bool {
        let mut last_taken = self.0.lock();
        let mut stores =
            clusters.iter().flat_map(|cluster| [Kind::Deployment, Kind::DaemonSet].map(|kind| cluster.store(kind)));
        let is_free = now - *last_taken >= WATCH_LAG
            && !stores.any(|store| store.find(|workload| workload.annotations().contains_key(UPGRADING)).is_some());
        if is_free {
            *last_taken = now;
        }
        is_free
    }
}

/// The kind of workload that the model's placement needs, and the other kind.
pub fn kinds(model: &InferenceModel) -> (Kind, Kind) {
    match model.spec.placement {
        Placement::Replicated => (Kind::Deployment, Kind::DaemonSet),
        Placement::PerNode => (Kind::DaemonSet, Kind::Deployment),
    }
}

/// Leaves the pods as they are.
pub fn hold(live: &Workload) -> Plan {
    let kept = [PARTS, STOP_FIRST, SERVING_FLOOR, UPGRADING]
        .into_iter()
        .filter_map(|name| Some((name.into(), live.mark(name)?.into())));
    let template = live.0.data["spec"]["template"].clone();
    Plan { template, annotations: kept.collect(), stop_first: live.mark(STOP_FIRST).is_some(), ..Plan::default() }
}

pub fn plan(template: Template, situation: &Situation, take_upgrade_turn: impl FnOnce() -> bool) -> Plan {
    let Template { value, parts } = template;
    let wanted = template_of(&value).to_owned();
    let mut plan =
        Plan { template: value, annotations: [(PARTS.into(), json!(parts).to_string())].into(), ..Plan::default() };
    let restart = |why: &str| Event::normal("Restarting", format!("replacing the pods, because {why} changed"));
    let Some(live) = situation.live else {
        plan.events.extend(situation.retiring.then(|| restart("spec.placement")));
        return plan;
    };
    let was_upgrading = live.mark(UPGRADING).is_some();

    // An altered template keeps its parts, so only the operator's own changes count as news here.
    let before: BTreeMap<String, String> =
        serde_json::from_str(live.mark(PARTS).unwrap_or_default()).unwrap_or_default();
    let names = before.keys().chain(parts.keys()).filter(|&name| before.get(name) != parts.get(name));
    let changed: Vec<_> = names.map(String::as_str).collect::<BTreeSet<_>>().into_iter().collect();
    if live.template() != wanted {
        // A model that does not serve has nothing to lose, and must not hold up the others.
        if changed.iter().all(|&name| name == DEFAULT_IMAGE_PART) && (was_upgrading || live.ready() > 0) {
            if !was_upgrading && !take_upgrade_turn() {
                return hold(live);
            }
            plan.annotations.insert(UPGRADING.into(), "true".into());
        }
        let why = if changed.is_empty() { "the operator's defaults".into() } else { changed.join(", ") };
        plan.events.push(restart(&why));
        return plan;
    }

    let has_old_pods = situation.replicas.iter().any(|replica| !replica.runs(&wanted));
    if was_upgrading && (has_old_pods || !live.is_observed() || (live.ready() == 0 && live.desired() > 0)) {
        plan.annotations.insert(UPGRADING.into(), "true".into());
    }
    make_room(&mut plan, situation, live, &wanted);
    plan
}

/// Once a new pod is overdue, stops one old pod, and no second until a new one is ready.
fn make_room(plan: &mut Plan, situation: &Situation, live: &Workload, wanted: &str) {
    let Situation { model, replicas, retiring, .. } = *situation;
    let has_outdated_pods = replicas.iter().any(|replica| replica.has_placement_of(model) && !replica.runs(wanted));
    plan.stop_first = has_outdated_pods && live.mark(STOP_FIRST).is_some();
    let mut floor: Option<usize> = live.mark(SERVING_FLOOR).and_then(|floor| floor.parse().ok()).filter(|_| retiring);

    if let Some(waited) = overdue(situation, wanted).filter(|_| !plan.stop_first) {
        let serving = replicas.iter().filter(|replica| replica.is_ready()).count();
        let outage = if serving <= 1 { "; this is an outage until a new pod is ready" } else { "" };
        let note = format!("a new pod has been unschedulable for {waited}s, so one old pod stops first{outage}");
        let warning = Event::warning("SurgeTimedOut", note);
        if let Some(obstacle) = switch::obstacle(model, replicas).filter(|_| retiring) {
            plan.events.extend(floor.is_none().then_some(warning));
            let floor = *floor.get_or_insert(serving.saturating_sub(1));
            let can_go = serving > floor || !obstacle.is_ready();
            plan.give_way = can_go.then(|| switch::without(obstacle, model, replicas));
        } else if has_outdated_pods {
            plan.events.push(warning);
            plan.stop_first = true;
        }
    }
    plan.annotations.extend(floor.map(|floor| (SERVING_FLOOR.into(), floor.to_string())));
    plan.annotations.extend(plan.stop_first.then(|| (STOP_FIRST.into(), "true".into())));
}

/// For how many seconds a new pod has found no node, if that is past `rollout.surgeTimeout`.
fn overdue(situation: &Situation, template: &str) -> Option<i64> {
    let timeout = seconds(&situation.model.spec.rollout.surge_timeout, DEFAULT_SURGE_TIMEOUT);
    let new = situation.replicas.iter().filter(|replica| replica.runs(template));
    let waited = new.filter_map(|replica| Some(situation.now - replica.unschedulable()?.0)).max()?;
    (timeout > 0 && waited >= timeout).then_some(waited)
}
