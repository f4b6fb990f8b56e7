//! Passes a step's rows between the back end and the scheduler, and works out constraints' masks outside the lock.

use std::time::{Duration, Instant};

use kvlodge_backend::{Chooser, Constraint, Pick, Picked};
use kvlodge_cache::AccountId;
use rustc_hash::FxHashMap;

use crate::Failure;
use crate::scheduler::Scheduler;

/// A scheduler that is held only for the moment of each use.
pub(crate) trait Locked {
    fn with<T>(&self, use_it: impl FnOnce(&mut Scheduler) -> T) -> T;
}

/// Lasts for one step.
pub(crate) struct Choices<'a, State> {
    state: &'a State,
    /// Once a tenant's masks have taken this long, its other constrained rows wait for the next step.
    mask_time: Duration,
    spent: FxHashMap<AccountId, Duration>,
}

impl<'a, State> Choices<'a, State> {
    pub fn new(state: &'a State, mask_time: Duration) -> Self {
        Self { state, mask_time, spent: FxHashMap::default() }
    }
}

impl<State: Locked> Chooser for Choices<'_, State> {
    fn pick(&mut self, run: usize, position: usize) -> Option<Pick> {
        let (mut pick, masking) = self.state.with(|scheduler| scheduler.pick(run, position))?;
        let Some(masking) = masking else { return Some(pick) };
        if self.spent.get(&masking.account).is_some_and(|spent| *spent >= self.mask_time) {
            self.state.with(|scheduler| scheduler.put_off(run, position));
            return None;
        }
        let started = Instant::now();
        let allowed = allowed(&mut **masking.constraint.lock(), masking.vocabulary);
        *self.spent.entry(masking.account).or_default() += started.elapsed();
        match allowed {
            Ok(allowed) => pick.draw.allowed = Some(allowed),
            Err(problem) => {
                self.state.with(|scheduler| scheduler.take(run, position, Err(Failure::Constraint(problem))))
            }
        }
        pick.draw.allowed.is_some().then_some(pick)
    }

    fn take(&mut self, run: usize, position: usize, picked: Option<Picked>) {
        let picked = picked.ok_or_else(|| Failure::Constraint("no token can come next".into()));
        self.state.with(|scheduler| scheduler.take(run, position, picked));
    }
}

fn allowed(constraint: &mut dyn Constraint, vocabulary: usize) -> Result<Vec<u32>, String> {
    let mut logits = vec![0.0; vocabulary];
    constraint.mask(&mut logits)?;
    let word = |logits: &[f32]| logits.iter().rfold(0, |word, logit| word << 1 | u32::from(*logit == 0.0));
    Ok(logits.chunks(32).map(word).collect())
}
