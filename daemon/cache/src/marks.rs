//! Blocks that a request asked to keep. While a mark lasts, its tenant's unmarked blocks go first.
//!
//! Marks play no part in which tenant loses a block: that goes by rank alone. When a marked block is due, its tenant
//! gives up an unmarked one, whose rank a marked block inherits. So the tenant holds the ranks that it would have held.

use std::collections::BTreeSet;
use std::time::Duration;

use kvlodge_backend::BlockId;

use crate::Chain;
use crate::ledger::{AccountId, Leaf, Rank};
use crate::pool::Pool;
use crate::reuse::Wait;

/// What a caller says about its cache. None of it decides a match.
#[derive(Clone, Default)]
pub struct Hints {
    pub retentions: Vec<Retention>,
    /// The same for requests that belong together. It must reach no log.
    pub key: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// The leading positions to keep. They may reach into the answer.
    pub tokens: usize,
    /// From the request's end.
    pub duration: Duration,
}

/// A parent is marked whenever its child is, so its mark ends no earlier.
#[derive(Default)]
pub(crate) struct Mark {
    /// Zero if there is none.
    pub until: Duration,
    trade: Option<Box<Trade>>,
}

/// A spared leaf stands in for its ancestors, which would have gone after it. It takes the rank of each in turn.
struct Trade {
    /// The one that would go next.
    ancestor: BlockId,
    /// Of the blocks that went instead. It is kept for the leaf itself.
    lowest: Standing,
}

#[derive(Clone, Copy)]
struct Standing {
    wait: Option<Wait>,
    rank: Rank,
}

/// An account's leaves, by whether they are marked. Only one that has ever set a mark has this.
pub(crate) struct MarkedLeaves {
    pub unmarked: BTreeSet<Leaf>,
    by_end: BTreeSet<(Duration, BlockId)>,
}

impl MarkedLeaves {
    pub fn set(&mut self, leaf: Leaf, mark: &Mark, is_queued: bool) {
        match (mark.until.is_zero(), is_queued) {
            (true, true) => self.unmarked.insert(leaf),
            (true, false) => self.unmarked.remove(&leaf),
            (false, true) => self.by_end.insert((mark.until, leaf.1)),
            (false, false) => self.by_end.remove(&(mark.until, leaf.1)),
        };
    }
}

impl Pool {
    /// For a block that a finished chain still leases, and has just ranked. It begins at position `start`.
    pub fn mark(&mut self, id: BlockId, chain: &Chain, start: usize) {
        self.tree[id].mark.trade = None;
        let covering = chain.retentions.iter().filter(|retention| start < retention.tokens);
        let Some(wanted) = covering.map(|retention| retention.duration).max() else { return };
        let duration = self.ledger[chain.account].ttl().map_or(wanted, |ttl| wanted.min(ttl));
        self.ledger.update(chain.account, |account| {
            let all_unmarked = || MarkedLeaves { unmarked: account.leaves.clone(), by_end: BTreeSet::new() };
            account.marks.get_or_insert_with(all_unmarked);
        });
        let mark = &mut self.tree[id].mark;
        mark.until = mark.until.max(self.now.saturating_add(duration));
    }

    /// The leaf that goes when `due` is its account's least valuable.
    pub fn spare_if_marked(&mut self, due: BlockId) -> BlockId {
        let is_marked = self.marked_until(due) > self.now;
        let substitute = if is_marked { self.first_unmarked(self.tree[due].account) } else { None };
        let victim = substitute.unwrap_or(due);
        self.end_trade(victim);
        // An attachment's rank is not its own to trade. It stays due, so its tenant alone pays for keeping it.
        if victim != due && self.sizes.is_plain() {
            self.pass_on(self.standing(victim), due);
        }
        victim
    }

    /// Whether evicting `due` would take a leaf that this account has marked, for want of an unmarked one.
    pub fn would_cost_a_mark(&mut self, account: AccountId, due: BlockId) -> bool {
        self.tree[due].account == account && self.marked_until(due) > self.now && self.first_unmarked(account).is_none()
    }

    /// An attachment is marked with its block of tokens. What no request could resume from is not worth keeping.
    fn marked_until(&self, leaf: BlockId) -> Duration {
        let node = &self.tree[leaf];
        if self.sizes.is_plain() {
            return node.mark.until;
        }
        let is_needed = node.attachment.as_ref().is_some_and(|attachment| !attachment.points.is_empty());
        if is_needed { self.tree[node.parent].mark.until } else { Duration::ZERO }
    }

    fn first_unmarked(&mut self, account: AccountId) -> Option<BlockId> {
        let Self { tree, ledger, now, .. } = self;
        ledger.update(account, |account| {
            let Some(marks) = &mut account.marks else { return };
            for (_, id) in marks.by_end.extract_if(..=(*now, BlockId::MAX), |_| true) {
                tree[id].mark.until = Duration::ZERO;
                marks.unmarked.insert((tree[id].rank, id));
            }
        });
        loop {
            let (_, id) = *self.ledger[account].marks.as_ref()?.unmarked.first()?;
            let until = self.marked_until(id);
            if until <= self.now {
                return Some(id);
            }
            self.change(id, |tree| tree[id].mark.until = until);
        }
    }

    /// Gives a substitute's standing to the block that would have gone: the spared leaf, or an ancestor of it.
    fn pass_on(&mut self, standing: Standing, leaf: BlockId) {
        let (spared, lowest) = match self.tree[leaf].mark.trade.take() {
            Some(trade) => {
                let mut both = [trade.lowest, standing];
                both.sort_by_key(|one| self.rank_at(*one));
                self.set_standing(trade.ancestor, both[1]);
                (trade.ancestor, both[0])
            }
            None => (leaf, standing),
        };
        let ancestor = self.tree[spared].parent;
        if self.is_retained(ancestor) && self.current_rank(ancestor) < self.rank_at(lowest) {
            self.set_standing(leaf, self.standing(ancestor));
            self.tree[leaf].mark.trade = Some(Box::new(Trade { ancestor, lowest }));
        } else {
            self.sort_chain(leaf, lowest);
        }
    }

    fn end_trade(&mut self, leaf: BlockId) {
        if let Some(trade) = self.tree[leaf].mark.trade.take() {
            self.sort_chain(leaf, trade.lowest);
        }
    }

    /// Deals out a leaf's `own` standing and those of its ancestors, the lowest to the leaf. A low one behind a higher
    /// would not come due, and another tenant would lose a block in its place.
    fn sort_chain(&mut self, leaf: BlockId, own: Standing) {
        let parent_of = |id: &BlockId| Some(self.tree[*id].parent).filter(|parent| self.is_retained(*parent));
        let chain: Vec<BlockId> = std::iter::successors(Some(leaf), parent_of).collect();
        let mut standings: Vec<_> = chain[1..].iter().map(|id| self.standing(*id)).chain([own]).collect();
        standings.sort_by_cached_key(|one| self.rank_at(*one));
        // The leaf comes last, since a partial one is queued by its parent's rank too.
        for (id, standing) in chain.into_iter().zip(standings).rev() {
            self.set_standing(id, standing);
        }
    }

    fn is_retained(&self, id: BlockId) -> bool {
        self.tree.get(id).is_some_and(|node| node.leases == 0)
    }

    fn standing(&self, id: BlockId) -> Standing {
        let node = &self.tree[id];
        let is_ranked_by_parent = self.current_rank(id) < self.rank_by(node.wait.as_ref(), node.rank);
        let wait = if is_ranked_by_parent { self.tree[node.parent].wait } else { node.wait };
        Standing { wait, rank: node.rank }
    }

    fn rank_at(&self, standing: Standing) -> Rank {
        self.rank_by(standing.wait.as_ref(), standing.rank)
    }

    fn set_standing(&mut self, id: BlockId, Standing { wait, rank }: Standing) {
        self.change(id, |tree| {
            tree[id].wait = wait;
            tree[id].rank = rank;
        });
    }
}
