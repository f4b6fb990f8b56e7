//! Keeps the leaves in the order of their worth, which changes as they age and as more is learned.

use std::collections::BTreeSet;
use std::time::Duration;

use kvlodge_backend::BlockId;

use crate::ledger::Rank;
use crate::pool::Pool;
use crate::reuse::Wait;

/// A request leaves about one leaf, so all are ranked again some 32 times while the pool's content is replaced.
const RERANKED_AT_ONCE: usize = 32;

/// Goes round the leaves of all accounts.
#[derive(Default)]
pub(crate) struct Reranking {
    pub leaves: BTreeSet<BlockId>,
    next: BlockId,
    last_time: Duration,
}

impl Pool {
    /// The rank that a block would be queued by now.
    pub fn current_rank(&self, id: BlockId) -> Rank {
        if let Some(rank) = self.rank_with_states(id) {
            return rank;
        }
        let node = &self.tree[id];
        let rank = self.rank_by(node.wait.as_ref(), node.rank);
        // Little is known of a partial block, and it must not keep its chain in the pool by that.
        let parent = self.tree.get(node.parent).filter(|_| node.len < self.reuse.block_size());
        match parent.and_then(|parent| parent.wait.as_ref()) {
            Some(wait) => rank.min(self.rank_by(Some(wait), rank)),
            None => rank,
        }
    }

    pub fn rank_by(&self, wait: Option<&Wait>, rank: Rank) -> Rank {
        wait.map_or(rank, |wait| Rank { worth: self.reuse.worth(wait), ..rank })
    }

    /// Gives a block that is not queued another wait and rank, if it is worth more by them.
    pub fn raise(&mut self, id: BlockId, wait: Option<Wait>, rank: Rank) {
        let node = &self.tree[id];
        if self.rank_by(wait.as_ref(), rank) > self.rank_by(node.wait.as_ref(), node.rank) {
            self.tree[id].wait = wait;
            self.tree[id].rank = rank;
        }
    }

    /// Ranks the next few leaves again, if time has passed.
    pub fn rerank(&mut self) {
        let Reranking { leaves, next, last_time } = &mut self.reranking;
        if *last_time == self.reuse.now() {
            return;
        }
        *last_time = self.reuse.now();
        let round = leaves.range(*next..).chain(leaves.range(..*next));
        let due: Vec<BlockId> = round.take(RERANKED_AT_ONCE).copied().collect();
        *next = due.last().map_or(0, |last| last + 1);
        for id in due {
            let rank = self.current_rank(id);
            let node = &mut self.tree[id];
            self.ledger.update(node.account, |account| {
                account.set_leaf((node.rank, id), &node.mark, false);
                account.set_leaf((rank, id), &node.mark, true);
            });
            node.rank = rank;
        }
    }
}
