//! How long each kind of block is worth keeping, learned from when blocks of that kind came back.
//!
//! Time is counted in blocks taken from the pool, so LRU keeps a block for about one pool's worth of it. For each
//! class this estimates the chance of reuse at each age, counting blocks that are still waiting as not yet reused.
//! The pool is then divided among the classes where a block held for a unit of time buys the most reuse, which gives
//! each class a lifetime. A block's rank is its last use plus its lifetime. With nothing learned, that is LRU.

use super::hull::segments;

/// Ages are counted in slots.
const SLOTS_PER_POOL: usize = 16;
const AGES: usize = 256;
/// A class departs from the curve of all classes only on the evidence of more than a few requests. Blocks are no
/// measure of evidence, since those of one request return together.
const PRIOR_REQUESTS: f64 = 4.0;
const USE_CLASSES: usize = 5;
const TURN_CLASSES: usize = 3;
const SIZE_CLASSES: usize = 4;
const CLASSES: usize = 1 + USE_CLASSES + TURN_CLASSES * SIZE_CLASSES;

#[derive(Clone, Copy)]
pub(super) struct Class(u8);

impl Class {
    pub fn new(uses: u8, turn: u8, added_blocks: usize, is_partial: bool) -> Self {
        let index = if is_partial {
            0
        } else if uses > turn.saturating_add(1) {
            (uses.ilog2() as usize).min(USE_CLASSES)
        } else {
            let size = (added_blocks.max(1).ilog2() as usize / 2).min(SIZE_CLASSES - 1);
            let turn = usize::from(turn).min(TURN_CLASSES - 1);
            1 + USE_CLASSES + turn * SIZE_CLASSES + size
        };
        Self(index as u8)
    }
}

/// One block's wait for its next use.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    class: Class,
    since_slot: u32,
}

#[derive(Clone)]
struct Record {
    /// Blocks still waiting, by the slot in which they began, modulo [`AGES`].
    waiting: [u32; AGES],
    /// By age, with older evidence fading.
    reached: [f64; AGES],
    reused: [f64; AGES],
    arrivals: f64,
    lifetime: usize,
}

pub(super) struct Lifetimes {
    records: Vec<Record>,
    pool: usize,
    slot_length: u64,
    now: u64,
    /// The slots and the requests that the evidence covers, fading as it does.
    slots_seen: f64,
    requests: f64,
}

impl Lifetimes {
    pub fn new(pool: usize) -> Self {
        let record =
            Record { waiting: [0; AGES], reached: [0.0; AGES], reused: [0.0; AGES], arrivals: 0.0, lifetime: 0 };
        let slot_length = pool.div_ceil(SLOTS_PER_POOL).max(8) as u64;
        Self { records: vec![record; CLASSES], pool, slot_length, now: 0, slots_seen: 0.0, requests: 0.0 }
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    /// Wraps, which only ages are taken from.
    fn slot(&self) -> u32 {
        (self.now / self.slot_length) as u32
    }

    pub fn deadline(&self, class: Class) -> u64 {
        self.now + self.records[usize::from(class.0)].lifetime as u64 * self.slot_length
    }

    pub fn watch(&mut self, class: Class) -> Wait {
        let since_slot = self.slot();
        let record = &mut self.records[usize::from(class.0)];
        record.waiting[since_slot as usize % AGES] += 1;
        record.reached[0] += 1.0;
        record.arrivals += 1.0;
        Wait { class, since_slot }
    }

    pub fn reuse(&mut self, wait: Wait) {
        let age = self.stop_waiting(wait);
        if let Some(age) = age {
            self.records[usize::from(wait.class.0)].reused[age] += 1.0;
        }
    }

    /// Ends a wait whose outcome will not be known.
    pub fn lose(&mut self, wait: Wait) {
        self.stop_waiting(wait);
    }

    fn stop_waiting(&mut self, wait: Wait) -> Option<usize> {
        let age = self.slot().wrapping_sub(wait.since_slot) as usize;
        if age >= AGES {
            return None;
        }
        let waiting = &mut self.records[usize::from(wait.class.0)].waiting[wait.since_slot as usize % AGES];
        *waiting = waiting.saturating_sub(1);
        Some(age)
    }

    pub fn tick(&mut self) {
        self.now += 1;
        if self.now.is_multiple_of(self.slot_length) {
            self.slots_seen += 1.0;
            self.divide_pool();
            self.start_slot();
        }
    }

    fn start_slot(&mut self) {
        let slot = self.slot() as usize % AGES;
        let fade = 1.0 - 1.0 / AGES as f64;
        self.slots_seen *= fade;
        self.requests *= fade;
        for record in &mut self.records {
            record.waiting[slot] = 0;
            record.arrivals *= fade;
            for age in 0..AGES {
                let waiting = record.waiting[(slot + AGES - age) % AGES];
                record.reached[age] = record.reached[age] * fade + f64::from(waiting);
                record.reused[age] *= fade;
            }
        }
    }

    /// The chance of reuse at each age over all classes, and how many times that each class has.
    fn common_curve(&self, prior: f64) -> ([f64; AGES], [f64; CLASSES]) {
        let mut common = [0.0; AGES];
        let mut factors = [1.0; CLASSES];
        for _ in 0..2 {
            common = std::array::from_fn(|age| {
                let reused: f64 = self.records.iter().map(|record| record.reused[age]).sum();
                let weighted = self.records.iter().zip(factors).map(|(record, factor)| factor * record.reached[age]);
                let reached: f64 = weighted.sum();
                reused / (reached + 1.0)
            });
            factors = std::array::from_fn(|class| {
                let Record { reached, reused, .. } = &self.records[class];
                let expected: f64 = reached.iter().zip(&common).map(|(reached, chance)| reached * chance).sum();
                (reused.iter().sum::<f64>() + prior) / (expected + prior)
            });
        }
        (common, factors)
    }

    pub fn count_request(&mut self) {
        self.requests += 1.0;
    }

    fn divide_pool(&mut self) {
        let mut offers = Vec::new();
        let arrivals: f64 = self.records.iter().map(|record| record.arrivals).sum();
        let blocks_per_request = (arrivals / self.requests.max(1.0)).max(1.0);
        let prior = PRIOR_REQUESTS * blocks_per_request;
        let (common, factors) = self.common_curve(prior);
        for (class, record) in self.records.iter_mut().enumerate() {
            record.lifetime = 0;
            // Of the blocks that arrive in a slot, those that are still waiting at each age.
            let mut waiting = record.arrivals / self.slots_seen;
            let steps = (0..AGES).map(|age| {
                let expected = factors[class] * common[age];
                let chance = expected * (record.reused[age] + prior) / (expected * record.reached[age] + prior);
                let reused = waiting * chance.min(1.0);
                waiting -= reused;
                let held_on_average = waiting + reused / 2.0;
                (held_on_average, reused)
            });
            offers.extend(segments(steps).into_iter().map(|segment| (class, segment)));
        }
        offers.sort_by(|(_, a), (_, b)| b.slope().total_cmp(&a.slope()));
        let mut spare = self.pool as f64;
        for (class, segment) in offers {
            self.records[class].lifetime = segment.last_step + 1;
            spare -= segment.cost;
            if spare <= 0.0 {
                break;
            }
        }
    }
}
