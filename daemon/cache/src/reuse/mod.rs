//! What the cache remembers of past requests, and learns from them: miss reasons, eviction ranks and pressure.

mod curve;
mod demand;
mod explain;
mod fingerprint;
mod history;
mod hull;
mod lifetimes;
mod pressure;
mod recency;
mod record;

use std::time::Duration;

use kvlodge_backend::Token;
use rustc_hash::FxHashMap;

use self::demand::Demand;
use self::history::History;
use self::lifetimes::{Class, Lifetimes};
use self::recency::Recency;
use crate::ledger::{AccountId, Rank};
use crate::{CacheConfig, Departure};

/// Given a block's tokens, says when it is next needed.
type NextUse = Box<dyn FnMut(&[Token]) -> u64 + Send>;

/// The orders other than `Learned` are yardsticks for replaying traces.
pub enum Eviction {
    Learned,
    Lru,
    Optimal(NextUse),
}

/// Nothing of one tenant's past is visible to another.
#[derive(Default)]
struct TenantState {
    history: History,
    recency: Recency,
    demand: Demand,
}

/// Blocks arriving from a stopping replica. Times are those of [`Lifetimes`].
#[derive(Clone, Copy)]
struct Handover {
    began: u64,
    deadline: u64,
}

pub(crate) struct ReuseTracker {
    config: CacheConfig,
    tenants: FxHashMap<AccountId, TenantState>,
    lifetimes: Lifetimes,
    serial: u64,
    /// The latest one.
    handover: Option<Handover>,
}

impl ReuseTracker {
    pub fn new(config: CacheConfig) -> Self {
        Self {
            lifetimes: Lifetimes::new(config.blocks),
            config,
            tenants: FxHashMap::default(),
            serial: 0,
            handover: None,
        }
    }

    pub fn count_taken_block(&mut self) {
        self.lifetimes.tick();
    }

    pub fn note_running(&mut self, account: AccountId, blocks: usize, now: Duration) {
        if account != AccountId::SHARED {
            self.tenants.entry(account).or_default().demand.set_running(blocks, now, self.config.pressure_window);
        }
    }

    pub fn note_departure(&mut self, account: AccountId, checkpoints: &[u64], why: Departure) {
        let Some(tenant) = self.tenants.get_mut(&account) else { return };
        for checkpoint in checkpoints {
            if let Some(entry) = tenant.history.get_mut(*checkpoint) {
                entry.departure = Some(why);
            }
        }
    }

    pub fn erase(&mut self, account: AccountId) {
        let Some(tenant) = self.tenants.remove(&account) else { return };
        for watch in tenant.history.into_entries().filter_map(|entry| entry.watch) {
            self.lifetimes.lose(watch.wait);
        }
    }

    /// The rank of a block with no history here. One that another replica handed over counts as reused once. Those come
    /// most valuable first, so within a pool's worth of blocks each ranks below the one before.
    pub fn rank_now(&mut self, is_handed_over: bool) -> Rank {
        self.serial += 1;
        let now = self.lifetimes.now();
        if !is_handed_over {
            return Rank { deadline: now, serial: self.serial };
        }
        let ongoing = self.handover.filter(|handover| now - handover.began <= self.config.blocks as u64);
        let reused_once = Class::new(2, 0, 0, false);
        let handover = ongoing.unwrap_or(Handover { began: now, deadline: self.lifetimes.deadline(reused_once) });
        self.handover = Some(handover);
        Rank { deadline: handover.deadline, serial: u64::MAX - self.serial }
    }
}
