//! A lease's state or window from run to run, and the resume points that it leaves behind.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use kvlodge_backend::{BlockId, RunStates, Snapshot};

use super::Place;
use super::import::Import;
use super::places::follows_turn_start;
use crate::ledger::AccountId;
use crate::{Cache, Chain, Lease};

/// All its blocks are named by their attachments.
#[derive(Default)]
pub(crate) struct LeasedStates {
    /// Until it is `None`, the state or the window holds leftovers.
    pub import: Option<Import>,
    pub state: Option<BlockId>,
    /// The position that the state is at once the latest run is done. It cannot go back.
    pub advanced_to: usize,
    /// Those that are still to come.
    pub places: BTreeMap<usize, Place>,
    /// What the latest run is to write, by position.
    pub snapshots: Vec<(usize, BlockId)>,
    /// The index of the block of tokens that `windowed` starts with.
    pub first_windowed: usize,
    pub windowed: VecDeque<BlockId>,
    /// Up to this block of tokens, windowed KV is held or reserved. `None` without a window.
    pub windowed_until: Option<usize>,
}

impl LeasedStates {
    pub fn windowed_at(&self, index: usize) -> Option<BlockId> {
        self.windowed.get(index.checked_sub(self.first_windowed)?).copied()
    }

    pub fn windowed_end(&self) -> usize {
        self.first_windowed + self.windowed.len()
    }
}

impl Cache {
    /// Asks for a resume point at a position that is still to be computed, because another sequence will start there.
    pub fn expect_branch(&self, chain: &Chain, lease: &mut Lease, position: usize) {
        let is_new_place = position > lease.computed && !follows_turn_start(chain, position, self.block_size);
        if is_new_place && !self.pool.sizes.is_plain() {
            lease.states.places.insert(position, Place::Branch);
        }
    }

    /// Comes after [`Self::take_blocks`], for a run from what is computed up to `end`. [`Self::commit`] must follow the
    /// run, and with a recurrent state must take all of it.
    pub fn prepare_run(&mut self, chain: &Chain, lease: &mut Lease, end: usize) -> RunStates {
        let sizes = self.pool.sizes;
        let states = &mut lease.states;
        states.advanced_to = end;
        while sizes.windowed > 0 && states.windowed_end() * self.block_size < end {
            states.windowed.push_back(self.pool.take_attachment(chain.account, sizes.windowed));
        }
        if states.state.is_some() {
            for (&position, &place) in states.places.range(..=end) {
                let snapshot = self.take_spare_snapshot(chain, position, place);
                states.snapshots.extend(snapshot.map(|id| (position, id)));
            }
        }

        let pool = &self.pool;
        let snapshot = |&(position, id): &(usize, BlockId)| Snapshot { position, blocks: pool.blocks_of(id).collect() };
        RunStates {
            state: states.state.iter().flat_map(|id| pool.blocks_of(*id)).collect(),
            snapshots: states.snapshots.iter().map(snapshot).collect(),
            first_windowed: if sizes.windowed > 0 { states.first_windowed } else { 0 },
            windowed: states.windowed.iter().flat_map(|id| pool.blocks_of(*id)).collect(),
        }
    }

    /// The second half of [`Self::commit`], which has added the positions from `start` on.
    pub(crate) fn commit_states(&mut self, chain: &Chain, lease: &mut Lease, start: usize) {
        let computed = lease.computed;
        let is_pinned = chain.account == AccountId::SHARED && computed == chain.tokens().len() && computed > 0;
        let reached: Vec<(usize, Place)> = lease.states.places.extract_if(..=computed, |_, _| true).collect();
        if self.pool.sizes.windowed > 0 {
            for index in start / self.block_size..computed.div_ceil(self.block_size) {
                self.commit_windowed(lease, index);
            }
            for place in reached.into_iter().chain(is_pinned.then_some((computed, Place::Branch))) {
                self.keep_window(chain, lease, place);
            }
            self.slide_window(chain, lease);
        } else {
            for (position, id) in std::mem::take(&mut lease.states.snapshots) {
                for place in reached.iter().filter(|(at, _)| *at == position) {
                    self.keep_snapshot(chain, lease, *place, id);
                }
                self.pool.let_go_attachment(id, self.pool.now);
            }
            if let Some(state) = lease.states.state.filter(|_| is_pinned) {
                self.keep_snapshot(chain, lease, (computed, Place::Branch), state);
            }
        }
        self.pool.trim_to_limit(chain.account);
    }

    /// Makes a block's windowed KV matchable. That of a whole block is swapped for an equal one, if there is one.
    fn commit_windowed(&mut self, lease: &mut Lease, index: usize) {
        let holder = lease.blocks[index];
        let tokens = self.block_size.min(lease.computed - index * self.block_size);
        let own = &mut lease.states.windowed[index - lease.states.first_windowed];
        let is_twin = |other: &BlockId| other != own && self.pool.tree[*other].len == self.block_size;
        let twin = self.pool.windowed_of(holder).filter(is_twin).filter(|_| tokens == self.block_size);
        let Some(twin) = twin else { return self.pool.hang(*own, holder, tokens) };
        self.pool.hold(twin);
        for point in self.pool.attachment_mut(*own).points.clone() {
            self.pool.swap_attachment(point, *own, twin);
        }
        // An empty attachment is freed when it is let go.
        self.pool.tree[*own].len = 0;
        self.pool.let_go(*own, Duration::ZERO);
        *own = twin;
    }

    fn keep_window(&mut self, chain: &Chain, lease: &Lease, (position, place): (usize, Place)) {
        if self.pool.lacks_point(chain, &lease.blocks, position, place) {
            let window = self.pool.sizes.window_at(position);
            let attachments = window.map(|index| lease.states.windowed_at(index).expect("it is leased")).collect();
            self.pool.add_point(chain, &lease.blocks, (position, place), attachments);
        }
    }

    fn keep_snapshot(&mut self, chain: &Chain, lease: &Lease, (position, place): (usize, Place), id: BlockId) {
        if self.pool.lacks_point(chain, &lease.blocks, position, place) {
            let index = (position - 1) / self.block_size;
            self.pool.hang(id, lease.blocks[index], position - index * self.block_size);
            self.pool.add_point(chain, &lease.blocks, (position, place), vec![id]);
        }
    }

    /// Lets go of what lies behind the window, and reserves that room for what comes next before another can.
    fn slide_window(&mut self, chain: &Chain, lease: &mut Lease) {
        let states = &mut lease.states;
        let first = self.pool.sizes.window_at(lease.computed).start;
        for id in states.windowed.drain(..first - states.first_windowed) {
            self.pool.let_go_attachment(id, self.pool.now);
        }
        states.first_windowed = first;
        // It fails if others still read what was let go. The lease then has to grow as any other.
        if !self.is_overcommitted() {
            _ = self.grow(chain, lease, 0);
        }
    }

    /// How many more blocks of tokens need windowed KV reserved, for a lease with room for `capacity` blocks of tokens.
    pub(crate) fn windowed_shortfall(&self, lease: &Lease, capacity: usize) -> usize {
        let wanted = capacity.min(lease.states.first_windowed + self.pool.sizes.span);
        lease.states.windowed_until.map_or(0, |until| wanted.saturating_sub(until))
    }

    /// What a lease may still take, for its tokens and its window.
    pub fn reserved_blocks(&self, lease: &Lease) -> usize {
        let windowed = lease.states.windowed_until.map_or(0, |until| until - lease.states.windowed_end());
        lease.reserved + windowed * self.pool.sizes.windowed
    }

    /// Comes before the lease's blocks of tokens are let go. Its state becomes a snapshot, which takes no more memory.
    pub(crate) fn let_go_states(&mut self, chain: &Chain, lease: &mut Lease, place: Place, used: Duration) {
        let end = (lease.computed, place);
        if lease.computed > 0 && !lease.is_importing() && chain.account != AccountId::SHARED {
            match lease.states.state {
                // A sequence can be ended between a run and its commit.
                Some(state) if lease.states.advanced_to == lease.computed => {
                    self.keep_snapshot(chain, lease, end, state)
                }
                None if self.pool.sizes.windowed > 0 => self.keep_window(chain, lease, end),
                _ => {}
            }
        }
        let LeasedStates { state, snapshots, windowed, .. } = std::mem::take(&mut lease.states);
        for id in windowed.into_iter().chain(state).chain(snapshots.into_iter().map(|(_, id)| id)) {
            self.pool.let_go_attachment(id, used);
        }
        // The blocks have just been ranked, and their attachments' worth follows from that.
        for block in &lease.blocks {
            for id in self.pool.tree[*block].attachments.clone() {
                self.pool.refresh(id, used);
            }
        }
    }
}
