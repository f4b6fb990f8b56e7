//! One tenant's traffic over the pressure window.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::curve::Hits;

/// The window moves in steps of one slice.
const SLICES: u32 = 20;
/// Distances are rounded up to this many leading bits, which is within 7%.
const DISTANCE_BITS: u32 = 5;

/// Tokens that an unbounded cache would have reused, by the blocks that a cache needed for it.
#[derive(Default)]
pub(super) struct Reuse(pub BTreeMap<usize, u64>);

impl Reuse {
    pub fn add(&mut self, distance: usize, tokens: usize) {
        let bits = usize::BITS - distance.leading_zeros();
        let step = 1 << bits.saturating_sub(DISTANCE_BITS);
        *self.0.entry(distance.next_multiple_of(step)).or_default() += tokens as u64;
    }

    /// From each distance to the next: the further blocks, and the further tokens.
    pub fn steps(&self) -> impl Iterator<Item = (f64, f64)> {
        let nearer = std::iter::once(&0).chain(self.0.keys());
        self.0.iter().zip(nearer).map(|((distance, tokens), nearer)| ((distance - nearer) as f64, *tokens as f64))
    }
}

#[derive(Default)]
pub(super) struct Traffic {
    pub prompt_tokens: u64,
    pub reuse: Reuse,
    pub block_seconds: f64,
    pub hits: Hits,
}

#[derive(Default)]
pub(super) struct Demand {
    /// With their starts, oldest first.
    slices: VecDeque<(Duration, Traffic)>,
    running: usize,
    running_since: Duration,
}

impl Demand {
    pub fn set_running(&mut self, blocks: usize, now: Duration, window: Duration) {
        if now > self.running_since {
            self.slice(now, window).block_seconds += self.uncounted_block_seconds(now, window);
        }
        self.running = blocks;
        self.running_since = now;
    }

    pub fn count_request(&mut self, prompt_tokens: usize, now: Duration, window: Duration) -> &mut Traffic {
        let slice = self.slice(now, window);
        slice.prompt_tokens += prompt_tokens as u64;
        slice
    }

    pub fn traffic(&self, now: Duration, window: Duration) -> Traffic {
        let mut total = Traffic { block_seconds: self.uncounted_block_seconds(now, window), ..Traffic::default() };
        for (_, slice) in self.slices.iter().filter(|(start, _)| now - *start < window) {
            total.prompt_tokens += slice.prompt_tokens;
            total.block_seconds += slice.block_seconds;
            total.hits += slice.hits;
            for (distance, tokens) in &slice.reuse.0 {
                *total.reuse.0.entry(*distance).or_default() += tokens;
            }
        }
        total
    }

    fn uncounted_block_seconds(&self, now: Duration, window: Duration) -> f64 {
        self.running as f64 * window.min(now - self.running_since).as_secs_f64()
    }

    fn slice(&mut self, now: Duration, window: Duration) -> &mut Traffic {
        while self.slices.front().is_some_and(|(start, _)| now - *start >= window) {
            self.slices.pop_front();
        }
        if self.slices.back().is_none_or(|(start, _)| now - *start > window / SLICES) {
            self.slices.push_back((now, Traffic::default()));
        }
        &mut self.slices.back_mut().expect("a slice was just ensured").1
    }
}
