//! The promises about snapshots and windowed KV.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use kvlodge_backend::BlockId;
use kvlodge_cache::{AttachedHolding, Lease, MissReason};

use super::client::Ask;
use super::shadow::{Holdings, Owner, lineage};
use super::world::World;

impl World {
    pub fn attached(&self) -> Vec<AttachedHolding> {
        self.scheduler.cache.attached_holdings().collect()
    }

    /// All that a lease holds or has reserved.
    pub fn leased_blocks(&self, lease: &Lease) -> usize {
        let windowed = lease.reach() - self.rules.window_at(lease.computed()).start;
        lease.capacity() + self.rules.states.state_blocks + self.rules.windowed_blocks() * windowed
    }

    /// The least and the most that a request may reuse of what is held. Within a block, a window can be missed if it
    /// hangs on another block than the one that matches best.
    pub fn resumable(&self, ask: &Ask, owner: &Owner, holdings: &Holdings) -> RangeInclusive<usize> {
        let size = self.rules.shape.block_size;
        let reachable = self.shadow.reachable(ask, owner, holdings, &self.model, &self.rules);
        let attached = self.attached();
        let mut covered: BTreeMap<BlockId, Vec<usize>> = BTreeMap::new();
        for (holder, tokens) in attached.iter().filter_map(|one| one.holder) {
            covered.entry(holder).or_default().push(tokens);
        }
        let covers = |block, tokens| covered.get(&block).is_some_and(|all| all.iter().any(|one| *one >= tokens));
        let mut positions = vec![0];
        for (block, span) in reachable {
            let resumes_at = |position: &usize| {
                let tokens = position - span.start;
                if self.rules.states.state_blocks > 0 {
                    return covered.get(&block).is_some_and(|all| all.contains(&tokens));
                }
                let mut above =
                    lineage(holdings, &holdings[&block]).take(self.rules.window_at(*position).len()).skip(1);
                covers(block, tokens) && above.all(|holding| covers(holding.block, size))
            };
            positions.extend((span.start + 1..=span.end.min(ask.most_reused())).filter(resumes_at));
        }
        let is_sure = |position: &&usize| self.rules.states.state_blocks > 0 || position.is_multiple_of(size);
        *positions.iter().filter(is_sure).max().unwrap()..=*positions.iter().max().unwrap()
    }

    pub fn check_attachments(&mut self, holdings: &Holdings) {
        let attached = self.attached();
        let mut blocks: Vec<BlockId> = attached.iter().flat_map(|one| one.blocks.clone()).collect();
        blocks.extend(holdings.keys());
        blocks.sort_unstable();
        assert!(blocks.windows(2).all(|pair| pair[0] != pair[1]), "a block has two uses");
        for one in &attached {
            assert_eq!(one.blocks.len(), self.rules.largest_leaf());
            let Some((holder, tokens)) = one.holder else {
                assert!(one.leases == 1, "a state has leaked");
                continue;
            };
            let holder = &holdings[&holder];
            assert_eq!(one.payer, holder.payer, "a block's owner pays for its attachments");
            assert!(tokens <= holder.tokens && one.leases <= holder.leases);
            assert!(one.payer.is_some() || one.leases > 0, "Shared prefix: its blocks are pinned or gone");
        }
        // So that no request waits for a snapshot, or for what lies behind a window.
        if self.batch.planned.is_empty() && self.rules.policy.shared_prefixes.is_empty() {
            let leased = attached.iter().filter(|one| one.payer.is_some()).map(|one| one.leases * one.blocks.len());
            let leases = self.scheduler.running.values().map(|running| &running.lease);
            let needed = leases.map(|lease| self.leased_blocks(lease) - lease.capacity());
            assert!(leased.sum::<usize>() <= needed.sum(), "a request holds more than its state or its window");
        }
    }

    pub fn note_resume(&mut self, cached: usize, held: usize, reason: MissReason) {
        assert!(reason != MissReason::State || cached < held, "the reason is `state`, and no more was held");
        if !self.rules.is_plain() {
            self.see("a match that is cut back", 0 < cached && cached < held);
            self.see("a miss for want of a state", reason == MissReason::State);
        }
    }
}
