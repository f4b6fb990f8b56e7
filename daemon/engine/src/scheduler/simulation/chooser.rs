//! Hands a step's logits to the scheduler in both the ways that back ends do.

use std::cell::RefCell;
use std::time::Duration;

use kvlodge_backend::{Chooser, Sampler};

use crate::choices::{Choices, Locked};
use crate::scheduler::Scheduler;

impl Locked for RefCell<&mut Scheduler> {
    fn with<T>(&self, use_it: impl FnOnce(&mut Scheduler) -> T) -> T {
        use_it(&mut self.borrow_mut())
    }
}

/// Odd steps ask for every pick before the first result, as a GPU does. In every third, a tenant has time for one mask.
pub fn choose(scheduler: &mut Scheduler, rows: &[(usize, usize, Vec<f32>)]) {
    let together = if scheduler.steps % 2 == 1 { usize::MAX } else { 1 };
    let mask_time = if scheduler.steps.is_multiple_of(3) { Duration::ZERO } else { Duration::MAX };
    let state = RefCell::new(scheduler);
    let mut choices = Choices::new(&state, mask_time);
    for rows in rows.chunks(together) {
        let picks: Vec<_> = rows.iter().map(|(run, position, _)| choices.pick(*run, *position)).collect();
        for ((run, position, logits), pick) in rows.iter().zip(picks) {
            if let Some(pick) = pick {
                choices.take(*run, *position, Sampler::default().pick(logits, &pick));
            }
        }
    }
}
