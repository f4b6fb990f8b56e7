//! Reuse distances: how many distinct blocks a tenant has used since it last used a given one.
//!
//! Blocks are counted in cohorts of neighbouring places, which bounds the cost and blurs a distance by one cohort.

use rustc_hash::FxHashMap;

const COHORTS_PER_LIMIT: usize = 64;
const MAX_COHORTS: usize = 1024;

#[derive(Clone, Copy)]
struct Cohort {
    first_place: u64,
    blocks: usize,
}

fn index_of(cohorts: &[Cohort], place: u64) -> usize {
    cohorts.partition_point(|cohort| cohort.first_place <= place) - 1
}

#[derive(Default)]
pub(super) struct Recency {
    /// Oldest first.
    cohorts: Vec<Cohort>,
    next_place: u64,
    /// By place, the blocks of a snapshot or a window that count with the block there.
    attached: FxHashMap<u64, usize>,
}

/// Each cohort with the blocks in it and after it.
pub(super) struct Distances(Vec<Cohort>);

impl Distances {
    pub fn of(&self, place: u64) -> usize {
        self.0[index_of(&self.0, place)].blocks
    }
}

impl Recency {
    /// Counts a block as the most recent, and returns its place.
    pub fn push(&mut self, limit: usize) -> u64 {
        let size = limit.div_ceil(COHORTS_PER_LIMIT);
        match self.cohorts.last_mut().filter(|cohort| cohort.blocks < size) {
            Some(cohort) => cohort.blocks += 1,
            None => self.cohorts.push(Cohort { first_place: self.next_place, blocks: 1 }),
        }
        if self.cohorts.len() > MAX_COHORTS {
            self.coarsen();
        }
        self.next_place += 1;
        self.next_place - 1
    }

    /// Counts further blocks with the one that was pushed before the latest `later` ones.
    pub fn attach(&mut self, later: usize, blocks: usize) {
        let place = self.next_place - 1 - later as u64;
        let index = index_of(&self.cohorts, place);
        self.cohorts[index].blocks += blocks;
        self.attached.insert(place, blocks);
    }

    pub fn remove(&mut self, place: u64) {
        let index = index_of(&self.cohorts, place);
        self.cohorts[index].blocks -= 1 + self.attached.remove(&place).unwrap_or(0);
    }

    pub fn distances(&self) -> Distances {
        let mut sums = self.cohorts.clone();
        let mut newer = 0;
        for cohort in sums.iter_mut().rev() {
            newer += cohort.blocks;
            cohort.blocks = newer;
        }
        Distances(sums)
    }

    /// Joins neighbours while the blur stays a small share of their distance.
    fn coarsen(&mut self) {
        let mut distance: usize = self.cohorts.iter().map(|cohort| cohort.blocks).sum();
        self.cohorts.dedup_by(|newer, older| {
            let joins = newer.blocks == 0 || (older.blocks + newer.blocks) * 16 <= distance;
            if joins {
                older.blocks += newer.blocks;
            } else {
                distance -= older.blocks;
            }
            joins
        });
    }
}
