//! Which experts each row goes through, on the CPU.

use kvlodge_kernels::{Choice, Cpu};

use crate::decoder::{Rule, Scores, VectorId};

const TASK_ROWS: usize = 8;

/// The choices of a pass's rows. It allocates nothing while they fit its capacity.
#[derive(Default)]
pub(crate) struct Routing {
    /// `top_k` for each row, in the order of the experts.
    pub choices: Vec<Choice>,
}

impl Routing {
    pub fn with_capacity(choices: usize) -> Self {
        Self { choices: Vec::with_capacity(choices) }
    }

    /// Takes each row's logits, and the values of the decoder's vectors.
    pub fn choose(&mut self, logits: &[Vec<f32>], rule: &Rule, vectors: &[Vec<f32>]) {
        for (chosen, logits) in self.room(logits.len(), rule).chunks_mut(rule.top_k).zip(logits) {
            choose_row(chosen, logits, rule, vectors);
        }
    }

    /// [`Self::choose`], on all threads.
    pub fn choose_on<'a>(
        &mut self,
        cpu: &mut Cpu,
        rows: usize,
        logits: impl Fn(usize) -> &'a [f32] + Sync,
        rule: &Rule,
        vectors: &[Vec<f32>],
    ) {
        cpu.each_chunk(self.room(rows, rule), TASK_ROWS * rule.top_k, |first, choices| {
            for (row, chosen) in (first / rule.top_k..).zip(choices.chunks_mut(rule.top_k)) {
                choose_row(chosen, logits(row), rule, vectors);
            }
        });
    }

    fn room(&mut self, rows: usize, rule: &Rule) -> &mut [Choice] {
        self.choices.resize(rows * rule.top_k, Choice { expert: 0, weight: 0.0 });
        &mut self.choices
    }
}

fn choose_row(chosen: &mut [Choice], logits: &[f32], rule: &Rule, vectors: &[Vec<f32>]) {
    let values = |vector: Option<VectorId>| vector.map(|vector| &vectors[vector.0][..]);
    select(chosen, logits, values(rule.selection_bias));
    weigh(chosen, logits, rule, values(rule.expert_scales));
}

/// Finds the experts of highest rank, with ties going to the lower one. Each `weight` is left as its rank.
fn select(chosen: &mut [Choice], logits: &[f32], bias: Option<&[f32]>) {
    for (expert, &logit) in logits.iter().enumerate() {
        // Scores are in the order of their logits.
        let rank = bias.map_or(logit, |bias| sigmoid(logit) + bias[expert]);
        let so_far = &chosen[..expert.min(chosen.len())];
        let beaten = so_far.iter().rev().take_while(|choice| rank.total_cmp(&choice.weight).is_gt()).count();
        let place = so_far.len() - beaten;
        if place < chosen.len() {
            chosen.copy_within(place..chosen.len() - 1, place + 1);
            chosen[place] = Choice { expert, weight: rank };
        }
    }
    chosen.sort_unstable_by_key(|choice| choice.expert);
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
