//! The blocks that wait for their next use, held or not, and the evidence that their waits give.
//!
//! The blocks of one request and one class wait together as a batch, so the work here is by the request.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::age::{AGES, TICK, age_of, has_left};
use super::class::Class;
use super::hazard::Hazards;

/// How often the curves are fitted while a pool's worth of blocks is taken.
const FITS_PER_POOL: usize = 16;
/// Evidence fades by a factor of e while this many pools' worth of blocks are taken.
const MEMORY_POOLS: f64 = 64.0;
/// Several times what a request causes. It spreads the work that an idle hour leaves over the next requests.
const MOST_AGED_AT_ONCE: usize = 2048;

/// A request's batches have consecutive ids, in the order of their blocks.
pub(super) type BatchId = u64;

/// What a held block is ranked by. It outlasts the history, which is bounded.
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    batch: Option<BatchId>,
    class: Class,
    since: Duration,
}

impl Wait {
    /// Gives no evidence.
    pub(super) fn unwatched(since: Duration) -> Self {
        Self { batch: None, class: Class::default(), since }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub since: Duration,
    /// The conversation's, as in [`super::class::Turn`].
    pub gap: Option<f64>,
    class: Class,
    /// The first id after its request's.
    request_end: BatchId,
    blocks: usize,
    block_weight: f64,
    /// Where the evidence counts it as waiting, and with what weight.
    age: usize,
    counted: f64,
}

pub(super) struct Waits {
    hazards: Hazards,
    batches: FxHashMap<BatchId, Batch>,
    /// The batches at each age but the last, oldest first. Those that have ended are dropped when their turn comes.
    by_age: Vec<VecDeque<(Duration, BatchId)>>,
    next_id: BatchId,
    now: Duration,
    pool: usize,
    taken_since_fit: usize,
    /// The requests that the evidence covers and their weight, fading as it does.
    requests: f64,
    weight: f64,
}

impl Waits {
    pub fn new(pool: usize) -> Self {
        Self {
            hazards: Hazards::new(),
            batches: FxHashMap::default(),
            by_age: vec![VecDeque::new(); AGES - 1],
            next_id: 0,
            now: Duration::ZERO,
            pool,
            taken_since_fit: 0,
            requests: 0.0,
            weight: 0.0,
        }
    }

    /// The cache's time, except that each request takes a tick at least. So those of one instant still have an order.
    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn advance(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    pub fn count_taken_block(&mut self) {
        self.taken_since_fit += 1;
    }

    pub fn get(&self, id: BatchId) -> Option<Batch> {
        self.batches.get(&id).copied()
    }

    pub fn worth(&self, wait: &Wait) -> f64 {
        let batch = wait.batch.and_then(|id| self.batches.get(&id));
        let class = batch.map_or(&wait.class, |batch| &batch.class);
        self.hazards.worth(class, self.now - wait.since)
    }

    /// Starts the waits of a request's blocks, given the class of each.
    pub fn start(&mut self, classes: &[Class], gap: Option<f64>) -> Vec<(BatchId, Wait)> {
        let since = self.now;
        let runs = || classes.chunk_by(PartialEq::eq);
        let request_end = self.next_id + runs().count() as u64;
        let mut waits = Vec::with_capacity(classes.len());
        for (id, run) in (self.next_id..).zip(runs()) {
            let class = run[0];
            let blocks = run.len();
            // The blocks return together, so they are less evidence than their number. Yet more is at stake than in one.
            let weight = (blocks as f64).sqrt();
            let block_weight = weight / blocks as f64;
            self.put(id, Batch { since, gap, class, request_end, blocks, block_weight, age: 0, counted: 0.0 });
            self.by_age[0].push_back((since, id));
            self.weight += weight;
            waits.resize(waits.len() + blocks, (id, Wait { batch: Some(id), class, since }));
        }
        self.next_id = request_end;
        self.requests += 1.0;
        waits
    }

    /// Ends the waits of blocks that a request came back for, at the time of its admission.
    pub fn reuse(&mut self, id: BatchId, blocks: usize, admitted: Duration) {
        let Some(mut batch) = self.take(id) else { return };
        let weight = blocks as f64 * batch.block_weight;
        let reused_at = age_of(admitted.saturating_sub(batch.since));
        let counted_at = batch.age;
        self.hazards.count(&batch.class, |evidence| {
            evidence.reused[reused_at] += weight;
            // The batch may have been aged too little by now, or further while that request ran.
            for age in counted_at..=reused_at {
                evidence.passed[age] += weight;
            }
            for age in reused_at + 1..counted_at {
                evidence.passed[age] -= weight;
            }
        });
        batch.blocks -= blocks;
        self.put(id, batch);
    }

    /// Ends a block's wait whose outcome will not be known. The evidence follows when the batch next changes.
    pub fn lose(&mut self, id: BatchId) {
        let Some(batch) = self.batches.get_mut(&id) else { return };
        batch.blocks -= 1;
        if batch.blocks == 0 {
            self.take(id);
        }
    }

    /// The batches of a request that still wait with whole blocks, from one of them on.
    pub fn rest_of_request(&self, id: BatchId, batch: &Batch) -> Vec<BatchId> {
        let is_whole = |id: &BatchId| self.batches.get(id).is_some_and(|batch| batch.class != Class::PARTIAL);
        (id..batch.request_end).filter(is_whole).collect()
    }

    pub fn note_fork(&mut self, id: BatchId, forks: u8) {
        let Some(batch) = self.take(id) else { return };
        self.put(id, Batch { class: batch.class.after_fork(forks), ..batch });
    }

    /// Comes after each request: ages the batches, and fits the curves when that is due.
    pub fn learn(&mut self) {
        self.now = self.now.saturating_add(TICK);
        self.age_batches();
        if self.taken_since_fit * FITS_PER_POOL >= self.pool {
            self.fit();
        }
    }

    fn age_batches(&mut self) {
        let now = self.now;
        let mut aged = 0;
        // The oldest move first, which keeps each queue in order.
        for age in (0..AGES - 1).rev() {
            while aged < MOST_AGED_AT_ONCE
                && let Some((_, id)) = self.by_age[age].pop_front_if(|(since, _)| has_left(age, now - *since))
            {
                self.grow_older(id);
                aged += 1;
            }
        }
    }

    fn grow_older(&mut self, id: BatchId) {
        let Some(batch) = self.batches.get_mut(&id) else { return };
        let older = age_of(self.now - batch.since);
        let weight = batch.blocks as f64 * batch.block_weight;
        self.hazards.count(&batch.class, |evidence| {
            evidence.waiting[batch.age] -= batch.counted;
            evidence.waiting[older] += weight;
            for passed in &mut evidence.passed[batch.age..older] {
                *passed += weight;
            }
        });
        batch.age = older;
        batch.counted = weight;
        if let Some(queue) = self.by_age.get_mut(older) {
            queue.push_back((batch.since, id));
        }
    }

    fn fit(&mut self) {
        self.hazards.fit((self.weight / self.requests).max(1.0));
        let pools_taken = self.taken_since_fit as f64 / self.pool.max(1) as f64;
        let kept = (-pools_taken / MEMORY_POOLS).exp();
        self.hazards.fade(kept);
        self.requests *= kept;
        self.weight *= kept;
        self.taken_since_fit = 0;
    }

    /// Removes a batch from the waiting ones, to end it or to put it back changed.
    fn take(&mut self, id: BatchId) -> Option<Batch> {
        let batch = self.batches.remove(&id)?;
        self.hazards.count(&batch.class, |evidence| evidence.waiting[batch.age] -= batch.counted);
        Some(batch)
    }

    fn put(&mut self, id: BatchId, batch: Batch) {
        if batch.blocks == 0 {
            return;
        }
        let counted = batch.blocks as f64 * batch.block_weight;
        self.hazards.count(&batch.class, |evidence| evidence.waiting[batch.age] += counted);
        self.batches.insert(id, Batch { counted, ..batch });
    }
}
