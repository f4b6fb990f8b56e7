//! Whether a copy from one peer is likely to be faster than computing.

use std::time::Duration;

/// What copies from a peer have lately taken. One that has not been tried takes no time.
#[derive(Default)]
pub struct Speed {
    /// The connection, and the peer's step in progress.
    first_block: Duration,
    further_block: Duration,
}

/// What one copy has taken so far, less the time that its blocks waited for this replica.
#[derive(Default)]
pub struct Timing {
    pub blocks: usize,
    pub first_block: Duration,
    pub total: Duration,
}

impl Speed {
    /// `pace` is the time that computing one block takes.
    pub fn beats(&self, blocks: usize, pace: Duration) -> bool {
        let copying = self.first_block.as_secs_f64() + self.further_block.as_secs_f64() * (blocks as f64 - 1.0);
        copying <= pace.as_secs_f64() * blocks as f64
    }

    /// For each copy that is not made, so that a peer which has recovered gets another try.
    pub fn fade(&mut self) {
        self.first_block = self.first_block * 7 / 8;
        self.further_block = self.further_block * 7 / 8;
    }

    pub fn note(&mut self, timing: &Timing) {
        if timing.blocks == 0 {
            // It was given up, so the first block would have taken longer still.
            self.first_block = self.first_block.max(timing.total);
            return;
        }
        self.first_block = (self.first_block + timing.first_block) / 2;
        let further_blocks = (timing.blocks - 1).max(1);
        let further_block = (timing.total - timing.first_block).div_f64(further_blocks as f64);
        if timing.blocks > 1 || further_block > self.further_block {
            self.further_block = (self.further_block + further_block) / 2;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PACE: Duration = Duration::from_millis(25);

    fn after(blocks: usize, first_millis: u64, total_millis: u64) -> Speed {
        let first_block = Duration::from_millis(first_millis);
        let mut speed = Speed::default();
        speed.note(&Timing { blocks, first_block, total: Duration::from_millis(total_millis) });
        speed
    }

    #[test]
    fn a_slow_link_is_not_used_and_a_slow_start_only_for_long_copies() {
        let uses = |speed: Speed| [2, 200].map(|blocks| speed.beats(blocks, PACE));
        assert_eq!(uses(Speed::default()), [true, true]);
        assert_eq!(uses(after(100, 2, 40)), [true, true]);
        assert_eq!(uses(after(100, 100, 10_000)), [false, false]);
        assert_eq!(uses(after(100, 500, 540)), [false, true]);
        assert_eq!(uses(after(0, 0, 6000)), [false, false]);
        assert_eq!(uses(after(1, 2, 3000)), [false, false]);
    }

    #[test]
    fn a_slow_peer_is_tried_again() {
        let mut speed = after(100, 100, 10_000);
        (0..6).for_each(|_| speed.fade());
        assert!(speed.beats(200, PACE));
    }
}
