//! Reconciles an InferenceModel: read, validate, build, apply, status.

mod apply;
mod build;
mod disruption;
mod drift;
mod memory;
mod pins;
mod pod_events;
mod replicas;
mod rollout;
mod scaling;
mod settings;
mod status;
mod switch;
mod template;
#[cfg(test)]
mod tests;
mod upgrade;
mod warnings;
mod workload;

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kvlodge_crds::resources::{CachePolicy, InferenceModel, Placement};
use serde_json::json;

use self::apply::Writer;
use self::disruption::DisruptionBudget;
pub use self::memory::Memories;
use self::memory::Memory;
use self::replicas::Replica;
use self::rollout::Situation;
use self::settings::Configuration;
use self::status::Observed;
use self::switch::GiveWay;
use self::template::Template;
pub use self::upgrade::{UpgradeTurn, upgrading_model};
use self::workload::Workload;
use crate::cluster::{Cluster, Event, Kind, Object, key, parse};
use crate::conditions::{self, Cause};
use crate::controllers::Operator;

/// How often replicas are read: while something is under way, for the autoscaler, and otherwise.
const POLL_CHANGING: Duration = Duration::from_secs(1);
const POLL_SCALING: Duration = Duration::from_secs(3);
const POLL_STEADY: Duration = Duration::from_secs(10);
/// Seconds after new settings during which replicas are read at the fastest rate.
const PROPAGATION: i64 = 30;
/// A Deployment that shrinks removes the pod with the lowest.
const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

/// One reconcile of one model.
struct Pass<'a> {
    operator: &'a Operator,
    cluster: &'a Cluster,
    model: InferenceModel,
    namespace: String,
    /// In Unix seconds.
    now: i64,
}

pub async fn reconcile(operator: &Operator, cluster: &Cluster, object: &Object) -> Result<Duration> {
    let namespace = object.namespace().unwrap_or_default();
    let pass = Pass { operator, cluster, model: parse(object)?, namespace, now: Timestamp::now().as_second() };
    let memory = operator.memories.of(&pass.model, &operator.clusters);
    let memory = &mut *memory.lock().await;
    let policy_object = pass.model.spec.cache_policy_ref.as_ref();
    let policy_object = policy_object.and_then(|policy| cluster.get(Kind::CachePolicy, &pass.namespace, &policy.name));
    let policy: Option<CachePolicy> = policy_object.as_deref().map(parse).transpose()?;

    let mut replicas = replicas::read(&pass, &mut memory.reports).await?;
    memory.setup_failures.explain(&pass, &mut replicas).await;
    let shrunk = memory.shrunk_requests(&replicas);
    let configuration = settings::configure(&pass, policy.as_ref(), &replicas, memory).await?;
    // The settings are in force now, whether or not the rest succeeds.
    for warning in memory.settings_warnings.news(configuration.warnings.clone()) {
        cluster.publish(Kind::InferenceModel, object, &warning).await;
    }
    let mut events = Vec::from_iter(scaling::decide(&pass.model, &replicas, memory, pass.now));
    let served = serve(&pass, &configuration, &replicas, memory, &mut events).await?;
    let held_back = if served.waits_for_turn { upgrade::held_back(&operator.clusters) } else { None };
    let warnings = held_back.iter().map(|why| Event::warning("UpgradeHeldBack", why.clone()));
    events.extend(memory.upgrade_warnings.news(warnings.collect()));

    let observed = Observed {
        configuration: &configuration,
        replicas: &replicas,
        workload: served.workload.as_ref(),
        blocked: served.blocked,
        held_back: held_back.as_deref(),
    };
    let status = status::status(&pass.model, &observed, memory, pass.now);
    events.extend(conditions::events(&memory.status.conditions, &status.conditions));
    events.extend(shrunk.clone());
    memory.status = status;
    for event in &events {
        cluster.publish(Kind::InferenceModel, object, event).await;
    }
    let is_news = operator.memories.record(&pass.model, observed.enforcement());
    if let Some(policy) = &policy_object {
        if is_news {
            cluster.policy_queue.push(key(Kind::CachePolicy, &pass.namespace, &policy.name_any()));
        }
        if let Some(event) = &shrunk {
            cluster.publish(Kind::CachePolicy, policy, event).await;
        }
    }
    if cluster.write_status(Kind::InferenceModel, object, json!(memory.status)).await? {
        operator.metrics.wrote(Kind::InferenceModel);
    }

    let holds = |kind| memory.status.conditions.iter().any(|found| found.type_ == kind && found.status == "True");
    Ok(match holds("Ready") {
        false if pass.now - memory.settings_since < PROPAGATION => POLL_CHANGING,
        true if memory.autoscaler.is_none() => POLL_STEADY,
        _ => POLL_SCALING,
    })
}

struct Served {
    workload: Option<Workload>,
    /// What keeps the objects from being as specified.
    blocked: Option<Cause>,
    waits_for_turn: bool,
}

/// Applies the Services, the workload and its budget.
async fn serve(
    pass: &Pass<'_>,
    configuration: &Configuration,
    replicas: &[Replica],
    memory: &mut Memory,
    events: &mut Vec<Event>,
) -> Result<Served> {
    let (model, name) = (&pass.model, pass.model.name_any());
    let mut writer = Writer::new(pass, &mut memory.applied);
    let (kind, other_kind) = rollout::kinds(model);
    let service = writer.apply(Kind::Service, build::service(model)).await?;
    let peers = writer.apply(Kind::Service, build::peers_service(model)).await?;
    let live = writer.owned(kind, &name).await?.ok().flatten().map(Workload::parse).transpose()?;
    let retiring = pass.cluster.get(other_kind, &pass.namespace, &name).filter(|old| writer.owns(old));

    let options = &pass.operator.options;
    let gets_default_cpu = rollout::gets_default_cpu(live.as_ref());
    let template = match (&configuration.unusable, &configuration.settings) {
        (None, Some(settings)) => Ok(Template::new(model, &settings.model, options, gets_default_cpu)),
        (cause, _) => Err(cause.clone().unwrap_or(Cause::new("Invalid", "the model has no settings"))),
    };
    let situation = Situation { model, live: live.as_ref(), retiring: retiring.is_some(), replicas, now: pass.now };
    let take_turn = || pass.operator.upgrade_turn.take(&pass.operator.clusters, pass.now);
    let (plan, mut blocked) = match template {
        Ok(template) => (Some(rollout::plan(template, &situation, take_turn)), service.and(peers).err()),
        Err(cause) => (live.as_ref().map(|live| rollout::hold(&situation, live, options)), Some(cause)),
    };
    let Some(plan) = plan else { return Ok(Served { workload: None, blocked, waits_for_turn: false }) };

    if kind == Kind::Deployment && live.as_ref().is_some_and(|live| memory.desired < live.desired()) {
        replicas::annotate(pass, DELETION_COST, scaling::deletion_costs(replicas)).await;
    }
    let applied = match model.spec.placement {
        Placement::Replicated => writer.apply(kind, build::deployment(model, &plan, memory.desired)).await?,
        Placement::PerNode => writer.apply(kind, build::daemon_set(model, &plan, memory.desired)).await?,
    };
    let workload = match applied {
        Ok(applied) => {
            events.extend(plan.events);
            let applied = Workload::parse(applied)?;
            let give_way = if applied.serves_fully() { Some(GiveWay::Last) } else { plan.give_way };
            match retiring.zip(give_way) {
                Some((_, GiveWay::Last)) => writer.delete(other_kind, &name).await?,
                Some((old, GiveWay::One { pod, patch })) => {
                    let leaving = replicas.iter().filter(|replica| replica.pod.name_any() == pod);
                    replicas::annotate(pass, DELETION_COST, leaving.map(|replica| (replica, "-1".into())).collect())
                        .await;
                    writer.amend(other_kind, &old, patch).await?;
                }
                None => {}
            }
            Some(applied)
        }
        Err(cause) => {
            blocked = blocked.or(Some(cause));
            live
        }
    };
    if kind == Kind::Deployment && memory.desired > 1 {
        let live_budget = writer.owned(Kind::PodDisruptionBudget, &name).await?.ok().flatten();
        let budget = DisruptionBudget::new(memory.desired, replicas, live_budget.as_deref());
        let applied = writer.apply(Kind::PodDisruptionBudget, build::budget(model, &budget)).await?;
        blocked = blocked.or(applied.err());
    } else {
        writer.delete(Kind::PodDisruptionBudget, &name).await?;
    }
    Ok(Served { workload, blocked, waits_for_turn: plan.waits_for_turn })
}
