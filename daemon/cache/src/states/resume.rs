//! Starts a lease from a snapshot or a window, and learns from where it started.

use std::collections::BTreeMap;

use kvlodge_backend::BlockId;
use rustc_hash::FxHashSet;

use super::places::places_in;
use super::points::{PointId, anchor_of};
use super::{LeasedStates, Place};
use crate::ledger::AccountId;
use crate::tree::block_key;
use crate::{BlockCopy, Cache, Chain, Lease, Match};

/// Bounds the work for a request where many short ones end in the block after the same beginning.
const MOST_VISITS_IN_A_BLOCK: usize = 8;

impl Cache {
    /// [`Self::reserve`] for a model with a state or a window. There is room.
    pub(crate) fn resume(&mut self, chain: &Chain, found: Match, is_new_request: bool) -> (Lease, Vec<BlockCopy>) {
        let sizes = self.pool.sizes;
        let mut places = BTreeMap::new();
        let mut point = None;
        if chain.account != AccountId::SHARED {
            // What a preempted sequence finds is its own work.
            let branch = if is_new_request { found.held } else { 0 };
            places = places_in(chain, branch, self.block_size);
            point = self.visit_points(chain, &found, &places, is_new_request);
        }
        // A window is at hand where the lease starts. A snapshot there is the one that it starts from.
        places.retain(|position, _| *position >= found.tokens + usize::from(sizes.state > 0));

        let shared = self.shared_attachments(&found).to_vec();
        let copied = found.attachments.get(shared.len()).copied();
        for id in found.whole.iter().chain(&shared) {
            self.pool.hold(*id);
            self.pool.tree.note_use(*id, &chain.provenance);
        }
        let wanted = chain.tokens().len().div_ceil(self.block_size);
        let whole = found.whole.len();
        let needed = sizes.blocks_from(found.tokens, chain.tokens().len());
        let mut sources: Vec<BlockId> = found.partial.iter().map(|(block, _)| *block).collect();
        sources.extend(copied.into_iter().flat_map(|id| self.pool.blocks_of(id)));
        self.pool.reserve(chain.account, needed - whole - shared.len() * sizes.windowed);

        let first_windowed = sizes.window_at(found.tokens).start;
        let states = LeasedStates {
            advanced_to: found.tokens,
            places,
            first_windowed,
            windowed: shared.into(),
            windowed_until: (sizes.windowed > 0).then_some(wanted.min(first_windowed + sizes.span)),
            ..LeasedStates::default()
        };
        let mut lease =
            Lease { blocks: found.whole, reserved: wanted - whole, computed: whole * self.block_size, states };
        let copies = self.take_first_blocks(chain, &mut lease, &sources, found.partial.is_some());
        self.commit(chain, &mut lease, found.tokens);
        if let Some(point) = point {
            self.adopt(point, chain, &lease);
        }
        (lease, copies)
    }

    /// Takes the blocks that the sources are copied to: a partial block if there is one, and then an attachment's.
    fn take_first_blocks(
        &mut self,
        chain: &Chain,
        lease: &mut Lease,
        sources: &[BlockId],
        has_partial: bool,
    ) -> Vec<BlockCopy> {
        let state = if chain.tokens().is_empty() { 0 } else { self.pool.sizes.state };
        let taken: Vec<BlockId> = (0..sources.len().max(state)).map(|_| self.pool.take(chain.account)).collect();
        let targets = keep_in_place(sources, &taken);
        let (partial, attached) = targets.split_at(usize::from(has_partial));
        lease.blocks.extend(partial);
        lease.reserved -= partial.len();
        if state > 0 {
            lease.states.state = Some(self.pool.bundle(attached));
        } else if has_partial {
            lease.states.windowed.push_back(self.pool.bundle(attached));
        }
        targets.iter().for_each(|block| self.pool.note_unfilled(*block));
        let moves = sources.iter().zip(&targets).filter(|(from, to)| from != to);
        moves.map(|(&from, &to)| BlockCopy { from, to, slots: self.block_size }).collect()
    }

    /// Tells each point that the chain comes by whether it was of use, and returns the one that was.
    fn visit_points(
        &mut self,
        chain: &Chain,
        found: &Match,
        places: &BTreeMap<usize, Place>,
        is_new_request: bool,
    ) -> Option<PointId> {
        let points = &self.pool.points;
        let mut visited = Vec::new();
        let mut on_path = Vec::new();
        for index in 0..=found.whole.len() {
            let anchor = anchor_of(&found.whole, index);
            if points.has_any_after(anchor) {
                let span = index * self.block_size..found.tokens.min((index + 1) * self.block_size);
                let along = points.along(anchor, &block_key(&chain.owner, &chain.content, span));
                let beside = points.after(anchor, &chain.owner).filter(|id| !along.contains(id));
                visited.extend(beside.take(MOST_VISITS_IN_A_BLOCK));
                on_path.extend(along.iter().rev());
            }
        }
        let used: Option<PointId> = on_path.pop();
        let fallback = on_path.last().map_or(0, |id| points[*id].position);

        if is_new_request {
            self.pool.points.odds.fade();
            for id in visited.into_iter().chain(on_path.iter().copied()) {
                let class = self.pool.points[id].class;
                self.pool.points.odds.count_visit(class, 0.0);
                self.pool.set_class(id, class.passed());
            }
        }
        if let Some(id) = used {
            let point = &self.pool.points[id];
            let class = point.class;
            let saved_share = 1.0 - fallback as f64 / point.position as f64;
            if is_new_request {
                self.pool.points.odds.count_visit(class, saved_share);
            }
            if is_new_request || class.place == Place::Pause {
                self.pool.set_class(id, class.used());
            }
        }
        // A retry passes the start of the answer's turn, which the next turn needs no less for that.
        for id in on_path {
            let point = &self.pool.points[id];
            if places.get(&point.position) == Some(&Place::AnswerTurn) {
                self.pool.set_class(id, point.class.renewed(Place::AnswerTurn));
            }
        }
        used
    }

    /// Moves the point that a lease started from onto its blocks, so that it lasts as long as its latest user's.
    fn adopt(&mut self, id: PointId, chain: &Chain, lease: &Lease) {
        let Some(point) = self.pool.points.get(id) else { return };
        let index = (point.position - 1) / self.block_size;
        let attachment = point.last_attachment();
        let holder = lease.blocks[index];
        let tree = &self.pool.tree;
        if tree[holder].stale || tree[attachment].stale || tree[holder].account != tree[attachment].account {
            return;
        }
        let (old_holder, is_snapshot) = (tree[attachment].parent, self.pool.sizes.state > 0);
        // It is marked with its holder.
        self.pool.tree[holder].mark.until = tree[holder].mark.until.max(tree[old_holder].mark.until);
        if is_snapshot {
            if old_holder != holder {
                self.pool.rehang(attachment, holder);
            }
            // A handover is no use.
            if !chain.is_handed_over() {
                self.pool.refresh(attachment, self.pool.now);
            }
        } else if let Some(own) = lease.states.windowed_at(index).filter(|own| *own != attachment) {
            self.pool.swap_attachment(id, attachment, own);
        }
    }
}

/// Orders the taken blocks so that each source that is among them is its own target. Making room can evict the sources,
/// and one would otherwise be written before it is read.
fn keep_in_place(sources: &[BlockId], taken: &[BlockId]) -> Vec<BlockId> {
    let source_set: FxHashSet<BlockId> = sources.iter().copied().collect();
    let taken_set: FxHashSet<BlockId> = taken.iter().copied().collect();
    let mut others = taken.iter().copied().filter(|block| !source_set.contains(block));
    let mut targets = Vec::with_capacity(taken.len());
    for source in sources {
        targets.extend(if taken_set.contains(source) { Some(*source) } else { others.next() });
    }
    targets.extend(others);
    targets
}
