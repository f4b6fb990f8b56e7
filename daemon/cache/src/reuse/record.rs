//! Learning from a finished chain: what it used again, and how long its blocks are worth keeping.

use std::ops::Range;
use std::time::Duration;

use super::curve::Hits;
use super::fingerprint::Fingerprints;
use super::history::{Entry, Watch};
use super::lifetimes::Class;
use super::{Eviction, ReuseTracker, TenantState, explain};
use crate::Chain;
use crate::ledger::{Account, Rank};

/// A generation of history covers this many times a tenant's limit, so that reuse far beyond the pool is seen.
const HISTORY_PER_BLOCK: usize = 16;
/// Entries in a generation, for small pools: of one tenant at most, of all tenants together, and of one at least.
const SMALL_HISTORY: usize = 8192;
const SMALL_HISTORY_OF_ALL: usize = 131_072;
const LEAST_HISTORY: usize = 64;

/// What a finished request says about one of its blocks.
pub(crate) struct Ranking {
    pub rank: Rank,
    pub checkpoints: Vec<u64>,
}

struct Finished<'a> {
    chain: &'a Chain,
    account: &'a Account,
    prints: Fingerprints,
    /// The positions that shared prefixes' blocks hold.
    pinned_tokens: usize,
    /// The computed positions of each of its own blocks.
    spans: Vec<Range<usize>>,
    now: Duration,
}

impl ReuseTracker {
    /// Remembers a finished chain's own `blocks`, and ranks each one that holds any of the `computed` tokens.
    pub fn record(
        &mut self,
        chain: &Chain,
        blocks: Range<usize>,
        computed: usize,
        account: &Account,
        now: Duration,
    ) -> Vec<Ranking> {
        let size = self.config.block_size;
        let pinned_tokens = blocks.start * size;
        let spans = blocks.map(|index| index * size..computed.min((index + 1) * size));
        let spans = spans.filter(|span| !span.is_empty()).collect();
        let finished =
            Finished { chain, account, prints: Fingerprints::new(chain, computed), pinned_tokens, spans, now };
        let generation_size = self.generation_size(account.limit());

        // First, while distances are as this request found them.
        let earlier = self.count_reuse(&finished);
        self.lifetimes.count_request();
        let rankings = self.rank_blocks(&finished, &earlier);

        let TenantState { history, recency, .. } = self.tenants.entry(chain.account).or_default();
        for watch in history.age(generation_size).filter_map(|entry| entry.watch) {
            self.lifetimes.lose(watch.wait);
            recency.remove(watch.place);
        }
        rankings
    }

    /// Counts what an unbounded cache would have reused, and returns the entries of the leading blocks seen before.
    fn count_reuse(&mut self, finished: &Finished) -> Vec<Entry> {
        let Finished { chain, account, prints, pinned_tokens, spans, now } = finished;
        let TenantState { history, recency, demand } = self.tenants.entry(chain.account).or_default();
        let traffic = demand.count_request(chain.prompt_len, *now, self.config.pressure_window);
        let distances = recency.distances();
        let mut reusable_until = *pinned_tokens;
        let mut earlier = Vec::new();
        for span in spans {
            let is_watched = |end: &usize| history.get(prints.prefix(*end)).is_some_and(|entry| entry.watch.is_some());
            let Some(end) = (span.start + 1..=span.end).rev().find(is_watched) else { break };
            let entry = history.get_mut(prints.prefix(end)).expect("it was just found");
            let watch = entry.watch.take().expect("it is watched");
            let has_expired = account.ttl().is_some_and(|ttl| now.saturating_sub(entry.last_used()) >= ttl);
            if span.start < chain.prompt_len && !has_expired {
                reusable_until = end.min(chain.prompt_len);
                traffic.reuse.add(distances.of(watch.place), reusable_until - span.start);
                self.lifetimes.reuse(watch.wait);
            } else {
                self.lifetimes.lose(watch.wait);
            }
            recency.remove(watch.place);
            if end < span.end {
                break;
            }
            earlier.push(*entry);
        }
        traffic.hits += Hits::of(chain, reusable_until);
        earlier
    }

    /// Puts each block in the history, to wait for its next use.
    fn rank_blocks(&mut self, finished: &Finished, earlier: &[Entry]) -> Vec<Ranking> {
        let Finished { chain, account, prints, spans, now, .. } = finished;
        let TenantState { history, recency, .. } = self.tenants.entry(chain.account).or_default();
        let turn = earlier.last().map_or(0, Entry::next_turn);
        let added = spans.len() - earlier.len();
        let mut rankings = Vec::with_capacity(spans.len());
        for (index, span) in spans.iter().enumerate() {
            let uses = earlier.get(index).map_or(1, |entry| entry.uses.saturating_add(1));
            let class = Class::new(uses, turn, added, span.len() < self.config.block_size);
            let entry = Entry::new(uses, turn, *now);
            let watch = Watch { wait: self.lifetimes.watch(class), place: recency.push(account.limit()) };

            let block_end = prints.prefix(span.end);
            let has_hints = history.is_recent(block_end);
            let replaced = history.insert(block_end, Entry { watch: Some(watch), ..entry });
            if let Some(watch) = replaced.and_then(|entry| entry.watch) {
                self.lifetimes.lose(watch.wait);
                recency.remove(watch.place);
            }
            let mut checkpoints = vec![block_end];
            // A repeat of the prompt stops short of the answer, so the prompt's end is remembered too.
            if span.start < chain.prompt_len && chain.prompt_len < span.end {
                let prompt_end = prints.prefix(chain.prompt_len);
                history.touch(prompt_end, entry);
                checkpoints.push(prompt_end);
            }
            if self.config.explains_misses && !has_hints {
                explain::add_hints(history, chain, prints, span.clone());
            }

            self.serial += 1;
            let deadline = match &mut self.config.eviction {
                Eviction::Learned => self.lifetimes.deadline(class),
                Eviction::Lru => 0,
                Eviction::Optimal(next_use) => u64::MAX - next_use(&chain.tokens()[span.clone()]),
            };
            rankings.push(Ranking { rank: Rank { deadline, serial: self.serial }, checkpoints });
        }
        rankings
    }

    fn generation_size(&self, limit: usize) -> usize {
        let wanted = SMALL_HISTORY.max(HISTORY_PER_BLOCK * limit);
        let of_all = SMALL_HISTORY_OF_ALL.max(HISTORY_PER_BLOCK * self.config.blocks);
        let fair_share = of_all / self.tenants.len().max(1);
        wanted.min(fair_share).max(LEAST_HISTORY)
    }
}
