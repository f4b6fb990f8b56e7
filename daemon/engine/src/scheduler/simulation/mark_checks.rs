//! The promise that while a mark lasts, its tenant's unmarked blocks go first.

use std::collections::BTreeMap;
use std::time::Duration;

use kvlodge_backend::BlockId;
use kvlodge_cache::Holding;

use super::shadow::{Holdings, Owner};
use super::world::World;
use crate::scheduler::job::Ticket;

/// The latest that any mark can end, by a block's owner and first slot. Marks pass between blocks that begin alike.
pub type PossibleMarks = BTreeMap<(Owner, u64), Duration>;

/// The blocks that each running sequence would mark if it ended now, and until when.
pub type PendingMarks = Vec<(Ticket, BlockId, Duration)>;

/// The retained blocks that are certainly marked, and those that certainly are not.
#[derive(Default)]
pub struct Retained {
    marked: Vec<Holding>,
    unmarked: Vec<Holding>,
}

impl World {
    /// Comes before anything that can end a sequence.
    pub fn pending_marks(&mut self) -> PendingMarks {
        let size = self.rules.shape.block_size;
        let mut pending = Vec::new();
        for (ticket, running) in &self.scheduler.running {
            let client = &self.clients[&running.sequence.job];
            let Some(admitted) = client.admitted.as_ref().filter(|admitted| !admitted.lost_salt) else { continue };
            let ttl = self.rules.terms(&client.ask.tenant).and_then(|terms| terms.ttl).unwrap_or(Duration::MAX);
            for retention in client.ask.retentions() {
                let until = self.now + retention.duration.min(ttl);
                let slots = client.ask.slots(running.sequence.chain.tokens());
                for first in slots.iter().take(retention.tokens).step_by(size) {
                    let latest = self.possible_marks.entry((admitted.owner.clone(), first.context)).or_default();
                    *latest = until.max(*latest);
                }
                let covered = running.lease.blocks().iter().take(retention.tokens.div_ceil(size));
                pending.extend(covered.map(|block| (*ticket, *block, until)));
            }
        }
        pending
    }

    pub fn note_marks(&mut self, pending: PendingMarks) {
        for (_, block, until) in pending.into_iter().filter(|(ticket, ..)| !self.scheduler.running.contains_key(ticket))
        {
            let stamp = &mut self.shadow.stamps[block as usize];
            stamp.marked_until = until.max(stamp.marked_until);
        }
    }

    pub fn retained_by_mark(&self, holdings: &Holdings) -> Retained {
        let mut retained = Retained::default();
        for holding in holdings.values().filter(|holding| holding.leases == 0).cloned() {
            let stamp = self.shadow.of(&holding);
            let first = (stamp.owner.clone().unwrap(), self.model.blocks[holding.block as usize][0].context);
            if self.possible_marks.get(&first).is_none_or(|until| *until <= self.now) {
                retained.unmarked.push(holding);
            } else if stamp.marked_until > self.now && holding.tokens == self.rules.shape.block_size {
                // A partial block can also leave by being taken over.
                retained.marked.push(holding);
            }
        }
        retained
    }

    /// After a plan that freed blocks only by evicting them.
    pub fn check_marks(&mut self, before: &Retained) {
        let after = self.holdings();
        let is_lost =
            |marked: &Holding| !after.contains_key(&marked.block) || self.shadow.of(marked).marked_until.is_zero();
        let (lost, kept): (Vec<_>, Vec<_>) = before.marked.iter().partition(|marked| is_lost(marked));
        for unmarked in &before.unmarked {
            let is_same_tenant = |marked: &&Holding| marked.payer == unmarked.payer;
            if after.get(&unmarked.block) == Some(unmarked) {
                assert!(!lost.iter().any(is_same_tenant), "Retention: {lost:?} went before {unmarked:?}");
            } else {
                self.see("an unmarked block gone beside a marked one", kept.iter().any(is_same_tenant));
            }
        }
        self.see("a marked block evicted", lost.len());
    }
}
