//! From a row of logits to a token and its score, on the host.

use crate::{Adjustment, Draw, Pick, Picked, Score, Token};

const LANES: usize = 16;

/// Holds buffers that are reused from row to row.
#[derive(Default)]
pub struct Sampler {
    adjusted: Vec<f32>,
    candidates: Vec<(Token, f32)>,
}

impl Sampler {
    /// `None` if no token is allowed.
    pub fn pick(&mut self, logits: &[f32], pick: &Pick) -> Option<Picked> {
        let token = pick.given.or_else(|| self.draw(logits, &pick.draw))?;
        Some(Picked { token, score: pick.top.map(|top| self.score(logits, token, top)) })
    }

    fn draw(&mut self, logits: &[f32], draw: &Draw) -> Option<Token> {
        let logits = adjust(logits, draw, &mut self.adjusted);
        let best = maximum(logits);
        let likeliest = logits.iter().position(|logit| *logit == best).filter(|_| best > f32::NEG_INFINITY)? as Token;
        if draw.temperature <= 0.0 || draw.top_k == 1 {
            return Some(likeliest);
        }

        let (floor, candidates) = (draw.floor(), &mut self.candidates);
        let scaled = (0..).zip(logits).map(|(token, logit)| (token, (logit - best) / draw.temperature));
        candidates.clear();
        candidates.extend(scaled.filter(|(_, logit)| *logit >= floor).map(|(token, logit)| (token, logit.exp())));
        if draw.top_k > 0 {
            keep_likeliest(candidates, draw.top_k);
        }
        if draw.top_p < 1.0 {
            keep_nucleus(candidates, draw.top_p);
        }
        let target = f64::from(draw.uniform) / 2f64.powi(32) * weight(candidates);
        Some(reaching(candidates, target).map_or(likeliest, |index| candidates[index].0))
    }

    fn score(&mut self, logits: &[f32], token: Token, top: usize) -> Score {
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
}

fn adjust<'a>(logits: &'a [f32], draw: &Draw, adjusted: &'a mut Vec<f32>) -> &'a [f32] {
    if draw.adjustments.is_empty() && draw.allowed.is_none() {
        return logits;
    }
    adjusted.clear();
    adjusted.extend_from_slice(logits);
    for &Adjustment { token, is_repeated, shift } in &draw.adjustments {
        let (logit, penalty) = (&mut adjusted[token as usize], if is_repeated { draw.repetition_penalty } else { 1.0 });
        *logit = shift + if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
    }
    for (logits, word) in adjusted.chunks_mut(32).zip(draw.allowed.iter().flatten()) {
        let banned = logits.iter_mut().enumerate().filter(|(bit, _)| word >> bit & 1 == 0);
        banned.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
    }
    adjusted
}

fn keep_nucleus(candidates: &mut Vec<(Token, f32)>, top_p: f32) {
    let total = weight(candidates);
    // Tokens below this cannot be in the nucleus even all together, so they need no sorting.
    let floor = (total * f64::from(1.0 - top_p) / candidates.len() as f64).min(1.0);
    candidates.retain(|(_, weight)| f64::from(*weight) >= floor);
    keep_likeliest(candidates, usize::MAX);
    if let Some(last) = reaching(candidates, total * f64::from(top_p)) {
        candidates.truncate(last + 1);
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
