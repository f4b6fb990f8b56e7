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

use std::ops::Range;
use std::time::Duration;

use kvlodge_backend::Token;
use rustc_hash::FxHashMap;

use self::curve::Hits;
use self::demand::Demand;
use self::fingerprint::Fingerprints;
use self::history::{Entry, History};
use self::lifetimes::{Class, Lifetimes};
use self::recency::Recency;
use crate::ledger::{Account, AccountId, Rank};
use crate::{CacheConfig, Chain, Departure};

/// A generation of history covers this many times a tenant's limit, so that reuse far beyond the pool is seen.
const HISTORY_PER_BLOCK: usize = 16;
/// Entries in a generation, for small pools: of one tenant at most, of all tenants together, and of one at least.
const SMALL_HISTORY: usize = 8192;
const SMALL_HISTORY_OF_ALL: usize = 131_072;
const LEAST_HISTORY: usize = 64;

/// Given a block's tokens, says when it is next needed.
type NextUse = Box<dyn FnMut(&[Token]) -> u64 + Send>;

/// The orders other than `Learned` are yardsticks for replaying traces.
pub enum Eviction {
    Learned,
    Lru,
    Optimal(NextUse),
}

/// What a finished request says about one of its blocks.
pub(crate) struct Ranking {
    pub rank: Rank,
    pub checkpoints: Vec<u64>,
}

/// Nothing of one tenant's past is visible to another.
#[derive(Default)]
struct TenantHistory {
    history: History,
    recency: Recency,
    demand: Demand,
}

pub(crate) struct ReuseTracker {
    config: CacheConfig,
    tenants: FxHashMap<AccountId, TenantHistory>,
    lifetimes: Lifetimes,
    serial: u64,
    /// When the latest one began, and the deadline of its blocks.
    inheritance: Option<(u64, u64)>,
}

impl ReuseTracker {
    pub fn new(config: CacheConfig) -> Self {
        Self {
            lifetimes: Lifetimes::new(config.blocks),
            config,
            tenants: FxHashMap::default(),
            serial: 0,
            inheritance: None,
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
        if let Some(tenant) = self.tenants.remove(&account) {
            tenant
                .history
                .into_entries()
                .filter_map(|entry| entry.watch)
                .for_each(|watch| self.lifetimes.lose(watch.wait));
        }
    }

    /// The rank of a block with no history here. One that another replica valued counts as reused once. Those come
    /// most valuable first, so within a pool's worth of blocks each ranks below the one before.
    pub fn rank_now(&mut self, is_valued: bool) -> Rank {
        self.serial += 1;
        let now = self.lifetimes.now();
        if !is_valued {
            return Rank { deadline: now, serial: self.serial };
        }
        self.inheritance.take_if(|(began, _)| now - *began > self.config.blocks as u64);
        let (_, deadline) = *self.inheritance.get_or_insert((now, self.lifetimes.deadline(Class::new(2, 0, 0, false))));
        Rank { deadline, serial: u64::MAX - self.serial }
    }

    /// Remembers a finished chain's own `blocks`, and judges each one that holds any of the `computed` tokens.
    pub fn record(
        &mut self,
        chain: &Chain,
        blocks: Range<usize>,
        computed: usize,
        account: &Account,
        now: Duration,
    ) -> Vec<Ranking> {
        let size = self.config.block_size;
        let mut reusable_until = chain.prompt_len.min(blocks.start * size);
        let spans: Vec<_> = blocks
            .map(|index| index * size..computed.min((index + 1) * size))
            .filter(|span| !span.is_empty())
            .collect();
        let prints = Fingerprints::new(chain, computed);
        let generation = self.generation_size(account.limit());
        let TenantHistory { history, recency, demand } = self.tenants.entry(chain.account).or_default();

        // First what an unbounded cache would have reused, while distances are as this request found them.
        let ttl = account.ttl();
        let traffic = demand.count_request(chain.prompt_len, now, self.config.pressure_window);
        let distances = recency.distances();
        let mut earlier: Vec<Entry> = Vec::new();
        for span in &spans {
            let mut ends = (span.start + 1..=span.end).rev();
            let is_watched = |end: &usize| history.get(prints.prefix(*end)).is_some_and(|entry| entry.watch.is_some());
            let Some(end) = ends.find(is_watched) else { break };
            let Some(entry) = history.get_mut(prints.prefix(end)) else { break };
            let whole = end == span.end;
            earlier.extend(whole.then_some(*entry));
            let Some(watch) = entry.watch.take() else { break };
            if span.start < chain.prompt_len && ttl.is_none_or(|ttl| now.saturating_sub(entry.last_used()) < ttl) {
                reusable_until = end.min(chain.prompt_len);
                traffic.reuse.add(distances.of(watch.place), reusable_until - span.start);
                self.lifetimes.reuse(watch.wait);
            } else {
                self.lifetimes.lose(watch.wait);
            }
            recency.remove(watch.place);
            if !whole {
                break;
            }
        }

        if let Some(hit) = chain.first_hit.get().filter(|_| !chain.is_fork) {
            // The last token is computed whatever is held.
            let reusable = reusable_until.min(chain.prompt_len.saturating_sub(1));
            traffic.hits += Hits {
                prompts: chain.prompt_len as u64,
                shared: hit.shared_tokens as u64,
                own: (hit.tokens - hit.shared_tokens) as u64,
                avoidable_misses: reusable.saturating_sub(hit.tokens) as u64,
            };
        }

        self.lifetimes.count_request();
        let turn = earlier.last().map_or(0, Entry::next_turn);
        let added = spans.len() - earlier.len();
        let mut rankings = Vec::with_capacity(spans.len());
        for (index, span) in spans.iter().enumerate() {
            let uses = earlier.get(index).map_or(1, |entry| entry.uses.saturating_add(1));
            let class = Class::new(uses, turn, added, span.len() < size);
            let wait = self.lifetimes.watch(class);
            let place = recency.push(account.limit());
            let mut checkpoints = vec![prints.prefix(span.end)];
            let entry = Entry::new(uses, turn, now);
            let is_recent = history.is_recent(checkpoints[0]);
            let replaced =
                history.insert(checkpoints[0], Entry { watch: Some(history::Watch { wait, place }), ..entry });
            if let Some(watch) = replaced.and_then(|entry| entry.watch) {
                self.lifetimes.lose(watch.wait);
                recency.remove(watch.place);
            }
            // A repeat of the prompt stops short of the answer, so the prompt's end is remembered too.
            if span.start < chain.prompt_len && chain.prompt_len < span.end {
                checkpoints.push(prints.prefix(chain.prompt_len));
                history.touch(checkpoints[1], entry);
            }
            if self.config.explains_misses && !is_recent {
                explain::add_hints(history, chain, &prints, span.clone());
            }
            self.serial += 1;
            let deadline = match &mut self.config.eviction {
                Eviction::Learned => self.lifetimes.deadline(class),
                Eviction::Lru => 0,
                Eviction::Optimal(next_use) => u64::MAX - next_use(&chain.tokens()[span.clone()]),
            };
            rankings.push(Ranking { rank: Rank { deadline, serial: self.serial }, checkpoints });
        }

        for watch in history.age(generation).filter_map(|entry| entry.watch) {
            self.lifetimes.lose(watch.wait);
            recency.remove(watch.place);
        }
        rankings
    }

    fn generation_size(&self, limit: usize) -> usize {
        let share = SMALL_HISTORY_OF_ALL.max(HISTORY_PER_BLOCK * self.config.blocks) / self.tenants.len().max(1);
        SMALL_HISTORY.max(HISTORY_PER_BLOCK * limit).min(share).max(LEAST_HISTORY)
    }
}
