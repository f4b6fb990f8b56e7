//! What attachments are worth, and when the pool has memory to spare for a snapshot.
//!
//! A resume point is of use only to a request that reuses the block before it. So it is worth what that block is, times
//! a factor that weighs the tokens it is likely to save against the tokens that its memory could hold.

use std::time::Duration;

use kvlodge_backend::BlockId;

use super::Place;
use super::odds::Class;
use super::points::PointId;
use crate::ledger::{AccountId, Rank};
use crate::pool::Pool;
use crate::{Cache, Chain, Departure};

/// A system prompt's windowed KV can be in the window of every short conversation. It is ranked by this many of the
/// earliest and of the latest.
const POINTS_RANKED_BY: usize = 4;
/// Anything is worth most when it is new. So a snapshot is compared with a victim as it will be once it has waited for
/// this part of the victim's time, but no longer than an answer takes to read.
const WAIT_DIVISOR: u32 = 16;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

impl Pool {
    /// `None` for a block that is ranked as in any other model.
    pub fn rank_with_states(&self, id: BlockId) -> Option<Rank> {
        let node = &self.tree[id];
        let worthless = Rank { worth: 0, ..node.rank };
        let Some(attachment) = &node.attachment else {
            // Nothing can resume after tokens that have no attachment below them.
            return (!self.sizes.is_plain() && node.children == 0).then_some(worthless);
        };
        let (earliest, later) = attachment.points.split_at(POINTS_RANKED_BY.min(attachment.points.len()));
        let points = earliest.iter().chain(later.iter().rev().take(POINTS_RANKED_BY));
        Some(points.filter_map(|point| self.rank_of_point(*point)).max().unwrap_or(worthless))
    }

    /// `None` if the point is being removed.
    pub(super) fn rank_of_point(&self, id: PointId) -> Option<Rank> {
        let point = self.points.get(id)?;
        let holder = self.tree.get(self.tree.get(point.last_attachment())?.parent)?;
        let block = self.tree.get(point.anchor).filter(|anchor| anchor.account == holder.account).unwrap_or(holder);
        // A block has no wait until its first request ends.
        let Some(wait) = block.wait.or(self.reuse.wait_of(Duration::ZERO)) else {
            return Some(Rank { worth: block.rank.worth.max(1), ..block.rank });
        };
        let worth = f64::from_bits(self.reuse.worth(&wait)) * self.factor(point.class, point.position);
        Some(Rank { worth: worth.to_bits(), ..block.rank })
    }

    fn factor(&self, class: Class, position: usize) -> f64 {
        let saved = self.points.odds.share(class) * position as f64;
        let displaced = self.sizes.blocks_to_resume(position) * self.sizes.block_size;
        saved / (saved + displaced as f64)
    }

    fn is_worth_less(&self, victim: BlockId, factor: f64) -> bool {
        let idle = self.now.saturating_sub(self.tree[victim].last_used);
        let wait = self.reuse.wait_of(LONGEST_WAIT.min(idle / WAIT_DIVISOR));
        let worth = |wait| f64::from_bits(self.reuse.worth(&wait)) * factor;
        wait.is_none_or(|wait| self.current_rank(victim).worth <= worth(wait).to_bits())
    }

    /// Evicts what is worth less than a snapshot with this factor. Returns whether there is then room for it.
    fn clear_for_snapshot(&mut self, taker: AccountId, factor: f64) -> bool {
        self.rerank();
        loop {
            let account = &self.ledger[taker];
            let held_then = account.held() + self.sizes.state;
            let is_at_limit = held_then > account.limit();
            if !is_at_limit && self.tree.free() >= self.sizes.state {
                return true;
            }
            let own = account.leaves.first().map(|(_, id)| *id);
            let Some(victim) = (if is_at_limit { own } else { self.ledger.victim_for(taker) }) else { return false };
            let is_lent = self.tree[victim].account != taker && held_then <= account.guaranteed();
            if !is_lent && !self.is_worth_less(victim, factor) {
                return false;
            }
            if self.would_cost_a_mark(taker, victim) {
                return false;
            }
            if is_at_limit && self.ledger[taker].limit() < self.capacity {
                self.evict(victim, Departure::Limit);
            } else {
                self.evict_for(taker, victim);
            }
        }
    }
}

impl Cache {
    /// It is leased for one step only, and never from blocks that are reserved. So no request waits for it.
    pub(super) fn take_spare_snapshot(&mut self, chain: &Chain, position: usize, place: Place) -> Option<BlockId> {
        let blocks = self.pool.sizes.state;
        if self.is_stale(chain) || self.check_room(chain, blocks).is_err() {
            return None;
        }
        let factor = self.pool.factor(Class::new(place), position);
        let has_room = self.pool.clear_for_snapshot(chain.account, factor);
        if !has_room {
            return None;
        }
        self.pool.reserve(chain.account, blocks);
        Some(self.pool.take_attachment(chain.account, blocks))
    }
}
