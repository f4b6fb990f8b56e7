//! From a request's sampling settings to the terms on which one token is drawn.

use kvlodge_backend::{Adjustment, Draw, Mask, Token};

use crate::Sampling;

/// Where in a request a token is drawn. The random number depends on nothing else but the seed, so batching and
/// preemption cannot change it.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub choice: usize,
    pub position: usize,
}

pub(crate) fn draw(sampling: &Sampling, place: Place, adjustments: Vec<Adjustment>) -> Draw {
    let Sampling { temperature, top_p, top_k, min_p, repetition_penalty, .. } = *sampling;
    let words = [sampling.seed, place.choice as u64, place.position as u64];
    let hash = blake3::hash(words.map(u64::to_le_bytes).as_flattened());
    let uniform = u32::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[4 + index]));
    Draw { temperature, top_p, top_k, min_p, repetition_penalty, adjustments, allowed: None, uniform }
}

/// What is `allowed`, less the tokens that would end a choice. Those stay if they are all that there is.
pub(crate) fn without_ends(allowed: Option<Mask>, ends: &[Token], vocabulary: usize) -> Option<Mask> {
    let whole_word = |first: usize| u32::MAX >> (32 - (vocabulary - first).min(32));
    let mut rest = allowed.clone().unwrap_or_else(|| (0..vocabulary).step_by(32).map(whole_word).collect());
    for &end in ends {
        if let Some(word) = rest.get_mut(end as usize / 32) {
            *word &= !(1 << (end % 32));
        }
    }
    if rest.iter().all(|word| *word == 0) { allowed } else { Some(rest) }
}

#[cfg(test)]
mod tests {
    use kvlodge_backend::{Pick, Sampler};

    use super::*;
    use crate::penalties::Penalties;

    const CHANCES: [f32; 4] = [0.1, 0.5, 0.15, 0.25];

    fn shares(sampling: Sampling, tokens: &[Token], prompt_len: usize) -> [f32; 4] {
        let mut shares = [0.0; 4];
        let (prompt, answer) = tokens.split_at(prompt_len);
        let adjustments = Penalties::new(&sampling, prompt).adjustments(&sampling, answer);
        let place = Place { choice: 0, position: tokens.len() };
        for seed in 0..4000 {
            let draw = draw(&Sampling { seed, ..sampling.clone() }, place, adjustments.clone());
            let pick = Pick { draw, ..Pick::default() };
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
