//! Which experts each row goes through. The CPU's back ends choose here.

use candle_core::{DType, Tensor};
use kvlodge_kernels::Choice;

/// The choices of a pass's rows. It allocates nothing while they fit its capacity.
#[derive(Default)]
pub(crate) struct Routing {
    /// `top_k` for each row, in the order of the experts.
    pub choices: Vec<Choice>,
    candidates: Vec<usize>,
}

impl Routing {
    pub fn with_capacity(choices: usize, experts: usize) -> Self {
        Self { choices: Vec::with_capacity(choices), candidates: Vec::with_capacity(experts) }
    }

    /// Takes each row's logits. Of equal ones, the first expert's wins.
    pub fn choose<'a>(&mut self, rows: impl Iterator<Item = &'a [f32]>, top_k: usize) {
        self.choices.clear();
        for logits in rows {
            self.candidates.clear();
            self.candidates.extend(0..logits.len());
            self.candidates.select_nth_unstable_by(top_k - 1, |&a, &b| logits[b].total_cmp(&logits[a]).then(a.cmp(&b)));
            let chosen = &mut self.candidates[..top_k];
            chosen.sort_unstable();

            let greatest = chosen.iter().map(|&expert| logits[expert]).fold(f32::MIN, f32::max);
            let first = self.choices.len();
            self.choices
                .extend(chosen.iter().map(|&expert| Choice { expert, weight: (logits[expert] - greatest).exp() }));
            let total: f32 = self.choices[first..].iter().map(|choice| choice.weight).sum();
            self.choices[first..].iter_mut().for_each(|choice| choice.weight /= total);
        }
    }
}

/// A mixture in plain candle operations. `run` takes an expert's rows through it, into float32.
pub(crate) fn mix(
    input: &Tensor,
    router_logits: &Tensor,
    top_k: usize,
    run: impl Fn(usize, &Tensor) -> candle_core::Result<Tensor>,
) -> candle_core::Result<Tensor> {
    let mut routing = Routing::default();
    routing.choose(router_logits.to_vec2::<f32>()?.iter().map(Vec::as_slice), top_k);
    let mut members = vec![Vec::new(); router_logits.dim(1)?];
    for (index, choice) in routing.choices.iter().enumerate() {
        members[choice.expert].push(index);
    }

    // A row for each choice, one expert's after another's.
    let (choices, device) = (&routing.choices, input.device());
    let results = Tensor::zeros((choices.len(), input.dim(1)?), DType::F32, device)?;
    let (mut places, mut filled) = (vec![0; choices.len()], 0);
    for (expert, members) in members.iter().enumerate().filter(|(_, members)| !members.is_empty()) {
        let rows = Tensor::from_iter(members.iter().map(|index| (index / top_k) as u32), device)?;
        let weights = Tensor::from_iter(members.iter().map(|&index| choices[index].weight), device)?;
        let weighted = run(expert, &input.index_select(&rows, 0)?)?.broadcast_mul(&weights.unsqueeze(1)?)?;
        results.slice_set(&weighted.contiguous()?, 0, filled)?;
        for &index in members {
            places[index] = filled as u32;
            filled += 1;
        }
    }

    let mut sum = Tensor::zeros(input.shape(), DType::F32, device)?;
    for nth in 0..top_k {
        let places = Tensor::from_iter(places.iter().skip(nth).step_by(top_k).copied(), device)?;
        sum = (sum + results.index_select(&places, 0)?)?;
    }
    Ok(sum)
}
