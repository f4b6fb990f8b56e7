//! From a row of logits to a token and its score.

use kvlodge_backend::{Constraint, Token};
use rustc_hash::FxHashMap;

use crate::{Failure, Sampling, Score};

/// A token this far below the likeliest, in nats, is never drawn: all of them together weigh under one in 100,000.
const NEGLIGIBLE: f32 = 25.0;
const LANES: usize = 16;

/// Where in a request a token is drawn. The draw depends on nothing else, so batching and preemption cannot change it.
pub(crate) struct Draw<'a> {
    pub sampling: &'a Sampling,
    pub choice: usize,
    pub tokens: &'a [Token],
    pub prompt_len: usize,
}

/// Holds buffers that are reused from row to row.
#[derive(Default)]
pub(crate) struct Sampler {
    adjusted: Vec<f32>,
    candidates: Vec<(Token, f32)>,
    counts: FxHashMap<Token, u32>,
}

impl Sampler {
    pub fn sample(
        &mut self,
        logits: &[f32],
        draw: &Draw,
        constraint: Option<&mut Box<dyn Constraint>>,
    ) -> Result<Token, Failure> {
        let sampling = draw.sampling;
        self.adjusted.clear();
        self.adjusted.extend_from_slice(logits);
        self.penalize(draw);
        for (token, bias) in &sampling.logit_bias {
            self.adjusted[*token as usize] += bias;
        }
        if let Some(constraint) = constraint {
            constraint.mask(&mut self.adjusted).map_err(Failure::Constraint)?;
        }
        let best = maximum(&self.adjusted);
        let likeliest = self.adjusted.iter().position(|logit| *logit == best).filter(|_| best > f32::NEG_INFINITY);
        let likeliest = likeliest.ok_or_else(|| Failure::Constraint("no token can come next".into()))? as Token;
        if sampling.temperature <= 0.0 || sampling.top_k == 1 {
            return Ok(likeliest);
        }

        let floor = sampling.min_p.ln().max(-NEGLIGIBLE);
        let scaled = (0..).zip(&self.adjusted).map(|(token, logit)| (token, (logit - best) / sampling.temperature));
        self.candidates.clear();
        self.candidates.extend(scaled.filter(|(_, logit)| *logit >= floor).map(|(token, logit)| (token, logit.exp())));
        if sampling.top_k > 0 {
            keep_likeliest(&mut self.candidates, sampling.top_k);
        }
        if sampling.top_p < 1.0 {
            self.keep_nucleus(sampling.top_p);
        }
        let target = uniform(draw) * weight(&self.candidates);
        Ok(reaching(&self.candidates, target).map_or(likeliest, |index| self.candidates[index].0))
    }

    pub fn score(&mut self, logits: &[f32], token: Token, top: usize) -> Score {
        let best = maximum(logits);
        let log_sum = logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
        let logprob = |logit: f32| logit - best - log_sum;
        self.candidates.clear();
        if top > 0 {
            self.candidates.extend((0..).zip(logits.iter().copied()));
            keep_likeliest(&mut self.candidates, top);
        }
        let top = self.candidates.iter().map(|(token, logit)| (*token, logprob(*logit))).collect();
        Score { logprob: logprob(logits[token as usize]), top }
    }

    /// As in vLLM, repetition counts the prompt too; frequency and presence count the answer alone.
    fn penalize(&mut self, draw: &Draw) {
        let Sampling { repetition_penalty, frequency_penalty, presence_penalty, .. } = *draw.sampling;
        if repetition_penalty == 1.0 && frequency_penalty == 0.0 && presence_penalty == 0.0 {
            return;
        }
        self.counts.clear();
        let first = if repetition_penalty == 1.0 { draw.prompt_len } else { 0 };
        for (position, token) in draw.tokens.iter().enumerate().skip(first) {
            *self.counts.entry(*token).or_default() += u32::from(position >= draw.prompt_len);
        }
        for (token, generated) in &self.counts {
            let logit = &mut self.adjusted[*token as usize];
            *logit = if *logit > 0.0 { *logit / repetition_penalty } else { *logit * repetition_penalty };
            *logit -= frequency_penalty * *generated as f32 + if *generated > 0 { presence_penalty } else { 0.0 };
        }
    }

    fn keep_nucleus(&mut self, top_p: f32) {
        let total = weight(&self.candidates);
        // Tokens below this cannot be in the nucleus even all together, so they need no sorting.
        let floor = (total * f64::from(1.0 - top_p) / self.candidates.len() as f64).min(1.0);
        self.candidates.retain(|(_, weight)| f64::from(*weight) >= floor);
        keep_likeliest(&mut self.candidates, usize::MAX);
        if let Some(last) = reaching(&self.candidates, total * f64::from(top_p)) {
            self.candidates.truncate(last + 1);
        }
    }
}

/// Ignores NaN. Separate lanes let the compiler use vector instructions.
fn maximum(values: &[f32]) -> f32 {
    let larger = |a: f32, b: &f32| if *b > a { *b } else { a };
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        lanes = std::array::from_fn(|lane| larger(lanes[lane], &chunk[lane]));
    }
    lanes.iter().chain(rest).fold(f32::NEG_INFINITY, larger)
}

/// Sorts what it keeps, with ties going to the lower token.
fn keep_likeliest(candidates: &mut Vec<(Token, f32)>, count: usize) {
    let order = |a: &(Token, f32), b: &(Token, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, order);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(order);
}

fn weight(candidates: &[(Token, f32)]) -> f64 {
    candidates.iter().map(|(_, weight)| f64::from(*weight)).sum()
}

/// The candidate at which the running weight reaches `target`.
fn reaching(candidates: &[(Token, f32)], target: f64) -> Option<usize> {
    let mut sum = 0.0;
    candidates.iter().position(|(_, weight)| {
        sum += f64::from(*weight);
        sum >= target
    })
}

fn uniform(draw: &Draw) -> f64 {
    let place = [draw.sampling.seed, draw.choice as u64, draw.tokens.len() as u64].map(u64::to_le_bytes);
    let hash = blake3::hash(place.as_flattened());
    let bits = u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]));
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHANCES: [f32; 4] = [0.1, 0.5, 0.15, 0.25];

    fn shares(sampling: Sampling, tokens: &[Token], prompt_len: usize) -> [f32; 4] {
        let mut shares = [0.0; 4];
        for seed in 0..4000 {
            let draw = Draw { sampling: &Sampling { seed, ..sampling.clone() }, choice: 0, tokens, prompt_len };
            shares[Sampler::default().sample(&CHANCES.map(f32::ln), &draw, None).unwrap() as usize] += 1.0 / 4000.0;
        }
        shares
    }

    #[track_caller]
    fn assert_drawn_by(shares: [f32; 4], weights: [f32; 4]) {
        let total: f32 = weights.iter().sum();
        for (share, weight) in shares.iter().zip(weights) {
            let tolerance = if weight == 0.0 { 0.0 } else { 0.025 };
            assert!((share - weight / total).abs() <= tolerance, "{shares:?} against {weights:?}");
        }
    }

    #[test]
    fn each_setting_shapes_the_distribution() {
        let plain = Sampling::default;
        for (sampling, weights) in [
            (plain(), CHANCES),
            (Sampling { temperature: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { temperature: 1e-40, ..plain() }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { temperature: 0.5, ..plain() }, CHANCES.map(|chance| chance * chance)),
            (Sampling { top_k: 3, ..plain() }, [0.0, 0.5, 0.15, 0.25]),
            (Sampling { top_p: 0.7, ..plain() }, [0.0, 0.5, 0.0, 0.25]),
            (Sampling { top_p: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { min_p: 0.25, ..plain() }, [0.0, 0.5, 0.15, 0.25]),
            (Sampling { logit_bias: vec![(1, -100.0), (0, 2f32.ln())], ..plain() }, [0.2, 0.0, 0.15, 0.25]),
        ] {
            assert_drawn_by(shares(sampling, &[0], 1), weights);
        }
    }

    #[test]
    fn only_the_repetition_penalty_counts_the_prompt() {
        let (tokens, plain, half) = ([3, 1, 1], Sampling::default, 2f32.ln());
        assert_drawn_by(shares(Sampling { presence_penalty: half, ..plain() }, &tokens, 1), [0.1, 0.25, 0.15, 0.25]);
        assert_drawn_by(shares(Sampling { frequency_penalty: half, ..plain() }, &tokens, 1), [0.1, 0.125, 0.15, 0.25]);
        assert_drawn_by(shares(Sampling { repetition_penalty: 2.0, ..plain() }, &tokens, 1), [0.1, 0.25, 0.15, 0.0625]);
    }

    #[test]
    fn scores_are_log_probabilities_likeliest_first() {
        let score = Sampler::default().score(&CHANCES.map(|chance| chance.ln() + 70.0), 2, 2);
        assert!((score.logprob - 0.15f32.ln()).abs() < 1e-4);
        assert_eq!(score.top.iter().map(|(token, _)| *token).collect::<Vec<_>>(), [1, 3]);
        assert!((score.top[1].1 - 0.25f32.ln()).abs() < 1e-4);
    }

    #[test]
    fn a_row_with_no_usable_logit_is_an_error() {
        let draw = Draw { sampling: &Sampling::default(), choice: 0, tokens: &[0], prompt_len: 1 };
        assert!(Sampler::default().sample(&[f32::NAN, f32::NEG_INFINITY], &draw, None).is_err());
    }
}
