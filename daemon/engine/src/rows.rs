//! What a step's rows of logits are asked for, and what their results mean: scores, tokens, and sequences that end.
//!
//! The results are noted in the step's own plan, so no row needs the scheduler or its lock.

use std::time::{Duration, Instant};

use kvlodge_backend::{Chooser, Pick, Picked};
use kvlodge_cache::AccountId;
use rustc_hash::FxHashMap;

use crate::draw::{Place, without_ends};
use crate::outputs::Outputs;
use crate::scheduler::Planned;
use crate::{Failure, Finish};

/// Lasts for one step.
pub(crate) struct Rows<'a> {
    pub outputs: &'a mut Outputs,
    planned: &'a mut [Planned],
    vocabulary: usize,
    /// Once a tenant's masks have taken this long, its other constrained rows wait for the next step.
    mask_time: Duration,
    spent: FxHashMap<AccountId, Duration>,
}

impl<'a> Rows<'a> {
    pub fn new(outputs: &'a mut Outputs, planned: &'a mut [Planned], vocabulary: usize, mask_time: Duration) -> Self {
        Self { outputs, planned, vocabulary, mask_time, spent: FxHashMap::default() }
    }

    /// Over all tenants.
    pub fn time_on_masks(&self) -> Duration {
        self.spent.values().sum()
    }
}

impl Chooser for Rows<'_> {
    /// A row after a guess is asked for as if the guess were right, so it does not matter whether its result is in.
    fn pick(&mut self, run: usize, position: usize) -> Option<Pick> {
        let planned = self.planned.get_mut(run)?;
        let target = planned.target?;
        let output = self.outputs.of(target.job);
        let next = position + 1;
        if next < output.prompt_len {
            return Some(Pick {
                given: Some(output.scored_prompt[next]),
                top: output.prompt_logprobs,
                ..Pick::default()
            });
        }
        if next >= target.size {
            planned.ending = Some(Ok(Finish::Length));
            return None;
        }
        let unchecked_guesses = &planned.guesses[planned.generated.len()..next - planned.known_end];
        let mut allowed = None;
        if let Some(constraint) = output.constraint(target.choice) {
            // A constraint knows only what may follow the tokens that it has accepted.
            if !unchecked_guesses.is_empty() {
                return None;
            }
            let is_out_of_time = self.spent.get(&target.account).is_some_and(|spent| *spent >= self.mask_time);
            if is_out_of_time && planned.can_repeat_rows {
                // The next step computes this row again.
                planned.computed = position;
                return None;
            }
            let started = Instant::now();
            let mask = constraint.mask(self.vocabulary);
            *self.spent.entry(target.account).or_default() += started.elapsed();
            match mask {
                Ok(mask) => allowed = Some(mask),
                Err(problem) => {
                    planned.end(next, Err(Failure::Constraint(problem)));
                    return None;
                }
            }
        }
        let early_ends = output.early_ends(next);
        if !early_ends.is_empty() {
            allowed = without_ends(allowed, early_ends, self.vocabulary);
        }
        let mut draw = output.draw(Place { choice: target.choice, position: next }, unchecked_guesses);
        draw.allowed = allowed;
        Some(Pick { given: None, top: output.logprobs, draw })
    }

    fn take(&mut self, run: usize, position: usize, picked: Option<Picked>) {
        let Some(planned) = self.planned.get_mut(run) else { return };
        let Some(target) = planned.target else { return };
        let output = self.outputs.of(target.job);
        let next = position + 1;
        if next < output.prompt_len {
            if let Some(Picked { token, score: Some(score) }) = picked {
                output.listener.prompt_score(token, score);
            }
            planned.scored = next;
            return;
        }
        let Some(picked) = picked else {
            return planned.end(next, Err(Failure::Constraint("no token can come next".into())));
        };
        let token = picked.token;
        let stop = match output.push(target.choice, picked) {
            Ok(stop) => stop,
            Err(failure) => return planned.end(next, Err(failure)),
        };
        let was_guessed = planned.guesses.get(planned.generated.len()) == Some(&token);
        planned.generated.push(token);
        planned.computed = next;
        if let Some(finish) = stop {
            planned.end(next, Ok(finish));
        } else if next + 1 == target.size {
            planned.end(next, Ok(Finish::Length));
        } else if !was_guessed {
            planned.target = None;
        }
    }
}
