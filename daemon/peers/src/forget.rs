//! Forgetting on every replica.
//!
//! A call takes two rounds. The first reads every replica's clock, so that the time of the forgetting is after all that
//! any of them holds. The second tells them that time, so that all that comes later is after it. Replicas also tell each
//! other their records whenever those change and whenever they meet, which reaches one that missed the call.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::extract::State;
use axum::http::{Method, StatusCode};
use futures::future::join_all;
use kvlodge_cache::{Tenant, TenantRecord, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::Peers;
use crate::messages::RecordMessage;
use crate::watch::SILENCE;

pub const CLOCK_PATH: &str = "/peer/v1/clock";
pub const CALL_PATH: &str = "/peer/v1/forget";
pub const RECORDS_PATH: &str = "/peer/v1/forgettings";
/// For a replica to erase what a call covers.
pub const FORGET_TIMEOUT: Duration = Duration::from_secs(20);
/// About 4 MiB at most.
const RECORDS_AT_ONCE: usize = 256;

/// Why a replica has not confirmed a call. A tenant may read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Unconfirmed {
    #[error("the name of the replicas could not be resolved")]
    Unresolved,
    #[error("a replica is starting, is down or did not answer in time")]
    Silent,
    #[error("a replica runs a release that cannot forget")]
    OldRelease,
    #[error("a replica has another salt for this tenant, or does not admit it")]
    OtherSalt,
    #[error("a replica could not erase its disk")]
    Failed,
}

impl From<reqwest::Error> for Unconfirmed {
    fn from(error: reqwest::Error) -> Self {
        match error.status() {
            Some(StatusCode::NOT_FOUND) => Self::OldRelease,
            Some(StatusCode::CONFLICT) => Self::OtherSalt,
            Some(StatusCode::INTERNAL_SERVER_ERROR) => Self::Failed,
            _ => Self::Silent,
        }
    }
}

/// The other replicas that have answered each round so far, and why the rest have not.
#[derive(Default)]
pub struct Round {
    pub answered: Vec<SocketAddr>,
    pub failures: BTreeSet<Unconfirmed>,
}

impl Round {
    fn fail(&mut self, address: SocketAddr, cause: Unconfirmed) {
        tracing::warn!(peer = %address, %cause, "a peer has not confirmed a forgetting");
        self.failures.insert(cause);
    }
}

#[derive(Serialize, Deserialize)]
pub struct ClockReading {
    instance: u64,
    time: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    /// So that the receiver can tell whether the record's aliases are those of its own salt.
    tenant: String,
    record: RecordMessage,
}

impl Peers {
    /// The first round. The engine's clock is then ahead of each that was read.
    pub async fn read_clocks(&self) -> Round {
        let mut round = Round::default();
        let mut addresses = BTreeSet::new();
        for seed in &self.config.seeds {
            match timeout(SILENCE, tokio::net::lookup_host(seed)).await {
                Ok(Ok(resolved)) => addresses.extend(resolved),
                _ => _ = round.failures.insert(Unconfirmed::Unresolved),
            }
        }
        addresses.extend(self.peers.lock().keys());

        let readings = join_all(addresses.iter().map(|address| self.read_clock(*address))).await;
        let mut instances = BTreeMap::new();
        for (address, reading) in addresses.into_iter().zip(readings) {
            match reading {
                Ok(ClockReading { instance, time }) => {
                    self.engine.observe(time);
                    instances.insert(instance, address);
                }
                Err(error) => round.fail(address, error.into()),
            }
        }
        instances.remove(&self.told.lock().0.instance);
        round.answered = instances.into_values().collect();
        round
    }

    async fn read_clock(&self, address: SocketAddr) -> reqwest::Result<ClockReading> {
        self.call(Method::GET, address, CLOCK_PATH).timeout(SILENCE).send().await?.error_for_status()?.json().await
    }

    /// The second round.
    pub async fn forget(&self, first: Round, tenant: &Tenant, record: &TenantRecord) -> Round {
        let (Tenant::Listed(name) | Tenant::Unlisted(name)) = tenant;
        let call = Call { tenant: name.clone(), record: record.into() };
        let send = async |address: &SocketAddr| {
            let request = self.call(Method::POST, *address, CALL_PATH).json(&call).timeout(FORGET_TIMEOUT);
            request.send().await?.error_for_status()
        };
        let replies = join_all(first.answered.iter().map(send)).await;
        let mut round = Round { answered: Vec::new(), failures: first.failures };
        for (address, reply) in first.answered.into_iter().zip(replies) {
            match reply {
                Ok(_) => round.answered.push(address),
                Err(error) => round.fail(address, error.into()),
            }
        }
        round
    }

    /// Sends the records that have changed since the version `told`, and returns the version that the peer then has.
    pub(crate) async fn tell_forgettings(&self, address: SocketAddr, told: u64) -> Result<u64> {
        let (version, records) = self.records_since(told);
        for some in records.chunks(RECORDS_AT_ONCE) {
            let reply = self.call(Method::POST, address, RECORDS_PATH).json(some).timeout(SILENCE).send().await?;
            // A released replica has no such path. Requests whose owner was forgotten then pass it by.
            if reply.status() != StatusCode::NOT_FOUND {
                reply.error_for_status()?;
            }
        }
        Ok(version)
    }

    /// Takes the engine's lock for one tenant's record at a time.
    fn records_since(&self, told: u64) -> (u64, Vec<RecordMessage>) {
        let (version, tenants): (_, Vec<_>) = self.engine.with_forgettings(|forgettings| {
            (forgettings.version(), forgettings.changed_since(told).map(|record| record.tenant).collect())
        });
        let message = |tenant| self.engine.with_forgettings(|forgettings| forgettings.get(tenant).map(Into::into));
        (version, tenants.iter().filter_map(message).collect())
    }

    /// For a replica that starts with blocks on its disk: learns what was forgotten while it was down, from each peer
    /// that answers in time.
    pub async fn catch_up(&self) {
        let ask = async |address: SocketAddr| -> Result<()> {
            let reply = self.call(Method::GET, address, RECORDS_PATH).timeout(SILENCE).send().await?;
            let records: Vec<RecordMessage> = reply.error_for_status()?.json().await?;
            join_all(records.into_iter().map(|record| self.engine.forget(&record.into()))).await;
            Ok(())
        };
        let ask_all = async |seed: &String| {
            let addresses = tokio::net::lookup_host(seed).await.into_iter().flatten();
            join_all(addresses.map(ask)).await
        };
        _ = timeout(FORGET_TIMEOUT, join_all(self.config.seeds.iter().map(ask_all))).await;
    }
}

pub async fn tell_clock(State(peers): State<Arc<Peers>>) -> Json<ClockReading> {
    Json(ClockReading { instance: peers.told.lock().0.instance, time: peers.engine.timestamp() })
}

pub async fn accept_call(State(peers): State<Arc<Peers>>, Json(call): Json<Call>) -> StatusCode {
    let record = TenantRecord::from(call.record);
    let tenant = if record.is_listed { Tenant::Listed(call.tenant) } else { Tenant::Unlisted(call.tenant) };
    let outcome = peers.engine.forget(&record).await;
    // So that no peer goes on thinking that the blocks are here.
    peers.tell_changes();
    let has_same_salt = peers.engine.terms(&tenant).is_some_and(|terms| terms.alias(&tenant) == record.tenant);
    match outcome {
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR,
        Ok(()) if has_same_salt => StatusCode::NO_CONTENT,
        Ok(()) => StatusCode::CONFLICT,
    }
}

pub async fn accept_records(State(peers): State<Arc<Peers>>, Json(records): Json<Vec<RecordMessage>>) {
    for record in records {
        drop(peers.engine.forget(&record.into()));
        tokio::task::yield_now().await;
    }
}

pub async fn list_records(State(peers): State<Arc<Peers>>) -> Json<Vec<RecordMessage>> {
    Json(peers.records_since(0).1)
}
