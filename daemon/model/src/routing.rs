//! Which experts each row goes through, on the CPU.

use kvlodge_kernels::Choice;

use crate::decoder::{Rule, Scores, VectorId};

/// The choices of a pass's rows. It allocates nothing while they fit its capacity.
#[derive(Default)]
pub(crate) struct Routing {
    /// `top_k` for each row, in the order of the experts.
    pub choices: Vec<Choice>,
    /// One row's experts, each with what it is chosen by.
    candidates: Vec<(usize, f32)>,
}

impl Routing {
    pub fn with_capacity(choices: usize, experts: usize) -> Self {
        Self { choices: Vec::with_capacity(choices), candidates: Vec::with_capacity(experts) }
    }

    /// Takes each row's logits, and the values of the decoder's vectors.
    pub fn choose<'a>(&mut self, rows: impl Iterator<Item = &'a [f32]>, rule: &Rule, vectors: &[Vec<f32>]) {
        let values = |vector: Option<VectorId>| vector.map(|vector| &vectors[vector.0][..]);
        self.choices.clear();
        for logits in rows {
            let first = self.choices.len();
            self.select(logits, rule, values(rule.selection_bias));
            weigh(&mut self.choices[first..], logits, rule, values(rule.expert_scales));
        }
    }

    /// Appends one row's choices, with no weights yet.
    fn select(&mut self, logits: &[f32], rule: &Rule, bias: Option<&[f32]>) {
        // Scores are in the order of their logits.
        let rank = |expert: usize| bias.map_or(logits[expert], |bias| sigmoid(logits[expert]) + bias[expert]);
        self.candidates.clear();
        self.candidates.extend((0..logits.len()).map(|expert| (expert, rank(expert))));
        self.candidates.select_nth_unstable_by(rule.top_k - 1, |a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        let chosen = &mut self.candidates[..rule.top_k];
        chosen.sort_unstable_by_key(|&(expert, _)| expert);
        self.choices.extend(chosen.iter().map(|&(expert, _)| Choice { expert, weight: 0.0 }));
    }
}

fn weigh(chosen: &mut [Choice], logits: &[f32], rule: &Rule, expert_scales: Option<&[f32]>) {
    /// Sigmoids can all be zero.
    const LEAST_TOTAL: f32 = 1e-20;
    let greatest = chosen.iter().map(|choice| logits[choice.expert]).fold(f32::MIN, f32::max);
    let score = |logit: f32| match rule.scores {
        Scores::Softmax => (logit - greatest).exp(),
        Scores::Sigmoid => sigmoid(logit),
    };
    for choice in chosen.iter_mut() {
        choice.weight = score(logits[choice.expert]);
    }
    let total = match rule.scores {
        _ if rule.is_normalized => chosen.iter().map(|choice| choice.weight).sum::<f32>() + LEAST_TOTAL,
        Scores::Softmax => logits.iter().copied().map(score).sum(),
        Scores::Sigmoid => 1.0,
    };
    for choice in chosen {
        let own_scale = expert_scales.map_or(1.0, |scales| scales[choice.expert]);
        choice.weight = choice.weight / total * rule.scale * own_scale;
    }
}

fn sigmoid(logit: f32) -> f32 {
    (1.0 + (-logit).exp()).recip()
}
