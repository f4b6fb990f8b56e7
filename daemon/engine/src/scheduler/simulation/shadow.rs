//! Whose each block is and whether it may still match, as seen from outside the cache.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use kvlodge_backend::{BlockId, Digest};
use kvlodge_cache::{Holding, Tenant};

use super::client::Ask;
use super::model::{Model, Slot};
use super::rules::{Rules, common_len};

pub type Holdings = BTreeMap<BlockId, Holding>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub tenant: Tenant,
    pub salt: Digest,
    pub cache_salt: Option<String>,
}

#[derive(Clone, Default)]
pub struct Stamp {
    /// `None` for a shared prefix.
    pub owner: Option<Owner>,
    pub is_forgotten: bool,
    pub last_leased: Duration,
    /// Its mark lasts at least until then.
    pub marked_until: Duration,
}

pub struct Shadow {
    pub stamps: Vec<Stamp>,
    /// By owner and first slot: using a block's beginning counts as using the block.
    last_used: BTreeMap<(Option<Owner>, u64), Duration>,
}

fn slots<'a>(model: &'a Model, holding: &Holding) -> &'a [Slot] {
    &model.blocks[holding.block as usize][..holding.tokens]
}

/// A block and its ancestors, the first block last.
pub fn lineage<'a>(holdings: &'a Holdings, holding: &'a Holding) -> impl Iterator<Item = &'a Holding> {
    std::iter::successors(Some(holding), |holding| holding.parent.map(|parent| &holdings[&parent]))
}

impl Shadow {
    pub fn new(blocks: usize) -> Self {
        Self { stamps: vec![Stamp::default(); blocks], last_used: BTreeMap::new() }
    }

    pub fn of(&self, holding: &Holding) -> &Stamp {
        &self.stamps[holding.block as usize]
    }

    pub fn note_use(&mut self, holdings: &Holdings, model: &Model, now: Duration) {
        for holding in holdings.values().filter(|holding| holding.leases > 0) {
            self.stamps[holding.block as usize].last_leased = now;
            self.last_used
                .insert((self.of(holding).owner.clone(), model.blocks[holding.block as usize][0].context), now);
        }
    }

    pub fn note_slots_used(&mut self, owner: &Owner, slots: &[Slot], now: Duration) {
        self.last_used.extend(slots.iter().map(|slot| ((Some(owner.clone()), slot.context), now)));
    }

    pub fn last_used(&self, holding: &Holding, model: &Model) -> Duration {
        self.last_used[&(self.of(holding).owner.clone(), slots(model, holding)[0].context)]
    }

    /// Marks the blocks whose salt or adapter the rules no longer have, and all that follow them.
    pub fn forget(&mut self, holdings: &Holdings, model: &Model, rules: &Rules) {
        let is_lost = |holding: &Holding| {
            let lost_salt = |owner: &Owner| rules.terms(&owner.tenant).is_none_or(|terms| terms.salt != owner.salt);
            let mut adapters = slots(model, holding).iter().filter_map(|slot| slot.adapter);
            self.of(holding).is_forgotten
                || self.of(holding).owner.as_ref().is_some_and(lost_salt)
                || adapters.any(|adapter| !rules.policy.adapters.contains(&adapter))
        };
        let lost = holdings.values().filter(|holding| lineage(holdings, holding).any(is_lost));
        for block in lost.map(|holding| holding.block).collect::<Vec<_>>() {
            self.stamps[block as usize].is_forgotten = true;
        }
    }

    /// The longest beginning of the prompt that is held and that its owner may reuse, by looking at every block.
    pub fn longest_match(&self, ask: &Ask, owner: &Owner, holdings: &Holdings, model: &Model, rules: &Rules) -> usize {
        let ends = self.reachable(ask, owner, holdings, model, rules).into_iter().map(|(_, span)| span.end);
        ends.max().unwrap_or(0).min(ask.most_reused())
    }

    /// Each block that has some of such a beginning, with those positions.
    pub fn reachable(
        &self,
        ask: &Ask,
        owner: &Owner,
        holdings: &Holdings,
        model: &Model,
        rules: &Rules,
    ) -> Vec<(BlockId, Range<usize>)> {
        let (wanted, size) = (ask.slots(&ask.prompt), rules.shape.block_size);
        let shared_len = rules.shared_len(&ask.tenant, &ask.prompt);
        let reach = |holding: &Holding| {
            let start = (lineage(holdings, holding).count() - 1) * size;
            let equal = common_len(slots(model, holding), wanted.get(start..).unwrap_or(&[]));
            let usable = match self.of(holding) {
                Stamp { is_forgotten: true, .. } => 0,
                Stamp { owner: None, .. } => equal.min(shared_len.saturating_sub(start)),
                Stamp { owner: Some(theirs), .. } => equal * usize::from(theirs == owner),
            };
            (start, usable)
        };
        let reachable = holdings.values().filter(|holding| {
            reach(holding).1 > 0 && lineage(holdings, holding).skip(1).all(|above| reach(above).1 == size)
        });
        let spans = reachable.map(|holding| (holding.block, reach(holding)));
        spans.map(|(block, (start, usable))| (block, start..start + usable)).collect()
    }
}
