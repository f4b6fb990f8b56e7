//! The chance that a waiting block is reused at each age, and so what it is worth to keep.
//!
//! The chance is a product: the curve of all blocks, a correction for the block's kind, and one for each of its
//! features. A correction is the reuse that was seen over the reuse that was expected, so it is 1 without evidence.
//! Then the chance is the same in every step of age, and since the steps widen, the order is LRU.

use std::cell::RefCell;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::age::{AGES, interpolate, width};
use super::class::{Class, Feature, KINDS, Kind};

/// A correction departs from 1 only on the evidence of more than a few requests.
const PRIOR_REQUESTS: f64 = 4.0;
/// Each pass shares half of the evidence at an age between its two neighbours.
const SMOOTHING_PASSES: usize = 4;
/// No reuse is taken for certain, so that the later ages keep a meaning.
const HIGHEST_CHANCE: f64 = 0.95;

type ByAge = [f64; AGES];

/// What became of some blocks, by their weight.
pub(super) struct Evidence {
    /// At each age now.
    pub waiting: ByAge,
    /// Those that were at an age once, and either outlived it or were reused at it.
    pub passed: ByAge,
    pub reused: ByAge,
    correction: ByAge,
}

impl Default for Evidence {
    fn default() -> Self {
        Self { waiting: [0.0; AGES], passed: [0.0; AGES], reused: [0.0; AGES], correction: [1.0; AGES] }
    }
}

impl Evidence {
    /// The blocks that could have been reused at an age. One that is still there has had half its chance.
    fn exposed(&self, age: usize) -> f64 {
        (self.passed[age] + self.waiting[age] / 2.0).max(0.0)
    }

    fn fit(&mut self, expected_chances: &ByAge, prior: f64) {
        let expected: ByAge = std::array::from_fn(|age| self.exposed(age) * expected_chances[age]);
        let overall = (total(&self.reused) + prior) / (total(&expected) + prior);
        let reused = smooth(self.reused);
        let expected = smooth(expected);
        self.correction =
            std::array::from_fn(|age| overall * (reused[age] + prior) / (overall * expected[age] + prior));
    }
}

pub(super) struct Hazards {
    common: ByAge,
    kinds: [Evidence; KINDS],
    features: FxHashMap<(Kind, Feature), Evidence>,
    /// Worked out when first asked for after a fit.
    worths: RefCell<FxHashMap<Class, Box<ByAge>>>,
}

impl Hazards {
    pub fn new() -> Self {
        let common = [1.0 / AGES as f64; AGES];
        Self { common, kinds: Default::default(), features: FxHashMap::default(), worths: RefCell::default() }
    }

    /// Changes each body of evidence that a block of the class counts for.
    pub fn count(&mut self, class: &Class, change: impl Fn(&mut Evidence)) {
        change(&mut self.kinds[class.kind as usize]);
        for feature in class.features() {
            change(self.features.entry((class.kind, feature)).or_default());
        }
    }

    pub fn fade(&mut self, kept: f64) {
        for evidence in self.kinds.iter_mut().chain(self.features.values_mut()) {
            evidence.passed = evidence.passed.map(|weight| weight * kept);
            evidence.reused = evidence.reused.map(|weight| weight * kept);
        }
    }

    /// Takes the weight of an average request's blocks.
    pub fn fit(&mut self, request_weight: f64) {
        self.fit_common(request_weight);
        let prior = PRIOR_REQUESTS * request_weight;
        for evidence in &mut self.kinds {
            evidence.fit(&self.common, prior);
        }
        // Measured against what its kind really did, a feature that all blocks have corrects nothing.
        let observed: [ByAge; KINDS] = self.kinds.each_ref().map(|kind| {
            std::array::from_fn(|age| kind.reused[age] / kind.exposed(age).max(kind.reused[age]).max(f64::MIN_POSITIVE))
        });
        for ((kind, _), evidence) in &mut self.features {
            evidence.fit(&observed[*kind as usize], prior);
        }
        self.worths.get_mut().clear();
    }

    /// An age with less evidence than one request leans on the mean of all ages.
    fn fit_common(&mut self, request_weight: f64) {
        let turns = [Kind::FirstTurn, Kind::LaterTurn].map(|kind| &self.kinds[kind as usize]);
        let reused = smooth(std::array::from_fn(|age| turns.iter().map(|kind| kind.reused[age]).sum()));
        let exposed = smooth(std::array::from_fn(|age| turns.iter().map(|kind| kind.exposed(age)).sum()));
        let mean = (total(&reused) + request_weight) / (total(&exposed) + request_weight * AGES as f64);
        self.common =
            std::array::from_fn(|age| (reused[age] + request_weight * mean) / (exposed[age] + request_weight));
    }

    /// The reuse to be had for each second that a block is kept, if it is kept for as long as makes that highest.
    pub fn worth(&self, class: &Class, idle: Duration) -> f64 {
        let mut worths = self.worths.borrow_mut();
        let by_age = worths.entry(*class).or_insert_with(|| Box::new(best_rates(&self.chances(class))));
        interpolate(by_age, idle)
    }

    fn chances(&self, class: &Class) -> ByAge {
        let of_features = class.features().filter_map(|feature| self.features.get(&(class.kind, feature)));
        let mut chances = self.common;
        for evidence in of_features.chain([&self.kinds[class.kind as usize]]) {
            for (chance, correction) in chances.iter_mut().zip(&evidence.correction) {
                *chance *= correction;
            }
        }
        chances.map(|chance| chance.min(HIGHEST_CHANCE))
    }
}

/// For each age, the most reuse per second held that waiting on from there can give: the Gittins index.
fn best_rates(chances: &ByAge) -> ByAge {
    let mut rates = [0.0; AGES];
    // The best waits that follow one another from the age in hand, the nearest last.
    let mut later: Vec<Stretch> = Vec::new();
    for (age, chance) in chances.iter().enumerate().rev() {
        let mut best = Stretch { reuse: *chance, seconds: width(age) * (1.0 - chance / 2.0) };
        while let Some(next) = later.pop_if(|next| next.rate() >= best.rate()) {
            let still_waiting = 1.0 - best.reuse;
            best.reuse += still_waiting * next.reuse;
            best.seconds += still_waiting * next.seconds;
        }
        rates[age] = best.rate();
        later.push(best);
    }
    rates
}

/// What a block that is waiting at the start of some ages can expect of them.
struct Stretch {
    reuse: f64,
    seconds: f64,
}

impl Stretch {
    fn rate(&self) -> f64 {
        self.reuse.max(0.0) / self.seconds
    }
}

fn total(values: &ByAge) -> f64 {
    values.iter().sum()
}

fn smooth(mut values: ByAge) -> ByAge {
    for _ in 0..SMOOTHING_PASSES {
        values = std::array::from_fn(|age| {
            let neighbours = values[age.saturating_sub(1)] + values[(age + 1).min(AGES - 1)];
            values[age] / 2.0 + neighbours / 4.0
        });
    }
    values
}
