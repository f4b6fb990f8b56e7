//! From a request's sampling settings to the terms on which one token is drawn.

use kvlodge_backend::{Adjustment, Draw, Token};
use rustc_hash::FxHashMap;

use crate::Sampling;

/// Where in a request a token is drawn. The draw depends on nothing else, so batching and preemption cannot change it.
pub(crate) struct Place<'a> {
    pub choice: usize,
    /// All that comes before it: the known tokens, and then guesses.
    pub tokens: [&'a [Token]; 2],
    pub prompt_len: usize,
}

pub(crate) fn draw(sampling: &Sampling, place: &Place) -> Draw {
    let Sampling { temperature, top_p, top_k, min_p, repetition_penalty, .. } = *sampling;
    let position = place.tokens[0].len() + place.tokens[1].len();
    let hash = blake3::hash([sampling.seed, place.choice as u64, position as u64].map(u64::to_le_bytes).as_flattened());
    let uniform = u32::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[4 + index]));
    let adjustments = adjustments(sampling, place);
    Draw { temperature, top_p, top_k, min_p, repetition_penalty, adjustments, allowed: None, uniform }
}

/// As in vLLM, repetition counts the prompt too; frequency and presence count the answer alone.
fn adjustments(sampling: &Sampling, place: &Place) -> Vec<Adjustment> {
    let Sampling { repetition_penalty, frequency_penalty, presence_penalty, .. } = *sampling;
    let (prompt, answer) = place.tokens[0].split_at(place.prompt_len);
    let mut all = FxHashMap::<Token, Adjustment>::default();
    let mut adjust = |token: Token, is_repeated: bool, first_shift: f32, shift: f32| {
        let adjustment = all.entry(token).or_insert(Adjustment { token, is_repeated, shift: first_shift });
        adjustment.shift += shift;
    };
    if repetition_penalty != 1.0 || frequency_penalty != 0.0 || presence_penalty != 0.0 {
        for &token in answer.iter().chain(place.tokens[1]) {
            adjust(token, true, -presence_penalty, -frequency_penalty);
        }
    }
    if repetition_penalty != 1.0 {
        prompt.iter().for_each(|&token| adjust(token, true, 0.0, 0.0));
    }
    sampling.logit_bias.iter().for_each(|&(token, bias)| adjust(token, false, 0.0, bias));
    all.into_values().collect()
}

#[cfg(test)]
mod tests {
    use kvlodge_backend::{Pick, Sampler};

    use super::*;

    const CHANCES: [f32; 4] = [0.1, 0.5, 0.15, 0.25];

    fn shares(sampling: Sampling, tokens: &[Token], prompt_len: usize) -> [f32; 4] {
        let mut shares = [0.0; 4];
        for seed in 0..4000 {
            let (known, guessed) = tokens.split_at(tokens.len().min(2));
            let place = Place { choice: 0, tokens: [known, guessed], prompt_len };
            let pick = Pick { draw: draw(&Sampling { seed, ..sampling.clone() }, &place), ..Pick::default() };
            shares[Sampler::default().pick(&CHANCES.map(f32::ln), &pick).unwrap().token as usize] += 1.0 / 4000.0;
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
        let pick = Pick { given: Some(2), top: Some(2), ..Pick::default() };
        let score = Sampler::default().pick(&CHANCES.map(|chance| chance.ln() + 70.0), &pick).unwrap().score.unwrap();
        assert!((score.logprob - 0.15f32.ln()).abs() < 1e-4);
        assert_eq!(score.top.iter().map(|(token, _)| *token).collect::<Vec<_>>(), [1, 3]);
        assert!((score.top[1].1 - 0.25f32.ln()).abs() < 1e-4);
    }

    #[test]
    fn a_row_with_no_usable_logit_gives_no_token() {
        assert_eq!(Sampler::default().pick(&[f32::NAN, f32::NEG_INFINITY], &Pick::default()), None);
    }
}
