//! The changes to one choice's logits, kept up to date token by token.
//!
//! As in vLLM, repetition counts the prompt too; frequency and presence count the answer alone.

use kvlodge_backend::{Adjustment, Token};
use rustc_hash::FxHashMap;

use crate::Sampling;

#[derive(Clone, Default)]
pub(crate) struct Penalties {
    /// Without the biases, which are added last.
    adjustments: Vec<Adjustment>,
    entries: FxHashMap<Token, Entry>,
}

#[derive(Clone)]
struct Entry {
    /// Into `adjustments`.
    index: usize,
    is_in_answer: bool,
}

impl Penalties {
    pub fn new(sampling: &Sampling, prompt: &[Token]) -> Self {
        let mut penalties = Self::default();
        if sampling.repetition_penalty != 1.0 {
            for &token in prompt {
                let (_, adjustment) = penalties.entry(token);
                adjustment.is_repeated = true;
            }
        }
        for &(token, _) in &sampling.logit_bias {
            penalties.entry(token);
        }
        penalties
    }

    /// Takes the answer's next token.
    pub fn count(&mut self, sampling: &Sampling, token: Token) {
        let Sampling { repetition_penalty, frequency_penalty, presence_penalty, .. } = *sampling;
        if repetition_penalty == 1.0 && frequency_penalty == 0.0 && presence_penalty == 0.0 {
            return;
        }
        let (entry, adjustment) = self.entry(token);
        if !entry.is_in_answer {
            entry.is_in_answer = true;
            adjustment.is_repeated = true;
            adjustment.shift = -presence_penalty;
        }
        adjustment.shift -= frequency_penalty;
    }

    /// For the token after the answer so far and then `guesses`.
    pub fn adjustments(&self, sampling: &Sampling, guesses: &[Token]) -> Vec<Adjustment> {
        if !guesses.is_empty() {
            let mut guessed = self.clone();
            for &token in guesses {
                guessed.count(sampling, token);
            }
            return guessed.adjustments(sampling, &[]);
        }
        let mut adjustments = self.adjustments.clone();
        for (token, bias) in &sampling.logit_bias {
            adjustments[self.entries[token].index].shift += bias;
        }
        adjustments
    }

    fn entry(&mut self, token: Token) -> (&mut Entry, &mut Adjustment) {
        let entry = self.entries.entry(token).or_insert_with(|| {
            let index = self.adjustments.len();
            self.adjustments.push(Adjustment { token, is_repeated: false, shift: 0.0 });
            Entry { index, is_in_answer: false }
        });
        let adjustment = &mut self.adjustments[entry.index];
        (entry, adjustment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guess_counts_as_a_token_would_and_leaves_no_trace() {
        let sampling = Sampling {
            repetition_penalty: 2.0,
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            logit_bias: vec![(2, 4.0), (9, 1.0), (9, 2.0)],
            ..Sampling::default()
        };
        let mut penalties = Penalties::new(&sampling, &[1, 2, 1]);
        penalties.count(&sampling, 2);
        let after = |guesses: &[Token]| -> Vec<_> {
            let adjustments = penalties.adjustments(&sampling, guesses);
            adjustments.iter().map(|one| (one.token, one.is_repeated, one.shift)).collect()
        };
        assert_eq!(after(&[2, 3]), [(1, true, 0.0), (2, true, 3.0), (9, false, 3.0), (3, true, -0.75)]);
        assert_eq!(after(&[]), [(1, true, 0.0), (2, true, 3.25), (9, false, 3.0)]);
    }
}
