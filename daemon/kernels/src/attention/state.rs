//! A softmax in progress.

use std::f32::consts::LOG2_E;

use crate::kv::Heads;
use crate::packing::GROUP;
use crate::set::compiled_for;
use crate::vector::{MOST_LANES, Vector};

/// Weights may grow to this power of two before their reference is raised, so that it seldom is.
const HEADROOM: f32 = 8.0;

/// For each query: its weighted values, a vector that adds up to the weights' sum, and the score of weight 1.
pub(super) struct States<'a> {
    /// Of the weighted values.
    pub width: usize,
    pub stride: usize,
    pub floats: &'a mut [f32],
}

impl<'a> States<'a> {
    pub fn len(heads: Heads, queries: usize) -> usize {
        queries * (heads.size.next_multiple_of(GROUP) + 2 * MOST_LANES)
    }

    pub fn new(heads: Heads, queries: usize, memory: &'a mut [f32]) -> Self {
        let floats = &mut memory[..Self::len(heads, queries)];
        Self { width: heads.size.next_multiple_of(GROUP), stride: Self::len(heads, 1), floats }
    }

    pub fn clear(&mut self) {
        self.floats.fill(0.0);
        self.floats.chunks_exact_mut(self.stride).for_each(|state| state[self.width + MOST_LANES] = f32::MIN);
    }

    /// Turns one query's scores into weights, and counts them in. A score of negative infinity changes nothing.
    #[inline(always)]
    pub fn weigh<S: Vector>(&mut self, s: S, query: usize, scores: &mut [f32]) {
        let (sums, reference) = self.floats[query * self.stride..].split_at_mut(self.width + MOST_LANES);
        let reference = &mut reference[0];
        let mut greatest = s.load(scores);
        for scores in scores[S::LANES..].chunks_exact(S::LANES) {
            greatest = s.max(greatest, s.load(scores));
        }
        if s.any_greater(greatest, s.splat(*reference + HEADROOM)) {
            let raised = s.greatest(greatest);
            let factor = s.exp2(s.splat(*reference - raised));
            for sums in sums.chunks_exact_mut(S::LANES) {
                s.store(sums, s.mul(s.load(sums), factor));
            }
            *reference = raised;
        }
        let (reference, mut total) = (s.splat(*reference), s.load(&sums[self.width..]));
        for scores in scores.chunks_exact_mut(S::LANES) {
            let weights = s.exp2(s.sub(s.load(scores), reference));
            total = s.add(total, weights);
            s.store(scores, weights);
        }
        s.store(&mut sums[self.width..], total);
    }

    /// Merging with a cleared state, on either side, gives the other state.
    pub fn merge<S: Vector>(&mut self, s: S, other: &States) {
        let last = self.width + MOST_LANES;
        compiled_for!(s, {
            for (this, other) in self.floats.chunks_exact_mut(self.stride).zip(other.floats.chunks_exact(self.stride)) {
                let reference = this[last].max(other[last]);
                let factors = [s.exp2(s.splat(this[last] - reference)), s.exp2(s.splat(other[last] - reference))];
                for (this, other) in this[..last].chunks_exact_mut(S::LANES).zip(other.chunks_exact(S::LANES)) {
                    s.store(this, s.mul_add(s.load(other), factors[1], s.mul(s.load(this), factors[0])));
                }
                this[last] = reference;
            }
        });
    }

    #[inline(always)]
    pub fn write<S: Vector>(&self, s: S, query: usize, sink: Option<f32>, output: &mut [f32]) {
        let state = &self.floats[query * self.stride..];
        let sunk = sink.map_or(0.0, |score| (score * LOG2_E - state[self.width + MOST_LANES]).exp2());
        let factor = (s.sum(s.load(&state[self.width..])) + sunk).recip();
        for (output, value) in output.iter_mut().zip(state) {
            *output = value * factor;
        }
    }
}
