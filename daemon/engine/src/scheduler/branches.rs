//! A prompt that is being computed leaves a snapshot or a window where a waiting one turns off from it.

use kvlodge_backend::States;
use kvlodge_cache::{Cache, Chain};

use super::Scheduler;
use super::job::{Running, Ticket};

/// Each comparison takes time in proportion to the prompts.
const MOST_COMPARED: usize = 8;

impl Scheduler {
    /// For a request that has just arrived.
    pub(super) fn expect_arrival(&mut self, waiting: &Chain) {
        if self.states == States::default() {
            return;
        }
        let prefilling =
            self.running.values_mut().filter(|one| one.account() == waiting.account() && one.uncomputed() > 1);
        for running in prefilling.take(MOST_COMPARED) {
            expect_branch(&self.cache, running, waiting, self.shape.block_size);
        }
    }

    /// For a sequence that has just started.
    pub(super) fn expect_waiting(&mut self, ticket: Ticket) {
        let Some(running) = self.running.get_mut(&ticket).filter(|_| self.states != States::default()) else { return };
        let Running { sequence, lease, .. } = running;
        if self.jobs[&sequence.job].later_choices > 0 {
            self.cache.expect_branch(&sequence.chain, lease, sequence.chain.prompt_len() - 1);
        }
        for waiting in self.queues[&running.account()].by_age().take(MOST_COMPARED) {
            expect_branch(&self.cache, running, &waiting.chain, self.shape.block_size);
        }
    }
}

fn expect_branch(cache: &Cache, running: &mut Running, waiting: &Chain, least_gain: usize) {
    let Running { sequence, lease, .. } = running;
    let common = cache.reusable_from(waiting, &sequence.chain).min(waiting.tokens().len() - 1);
    if common >= lease.computed() + least_gain {
        cache.expect_branch(&sequence.chain, lease, common);
    }
}
