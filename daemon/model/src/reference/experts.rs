//! A mixture of experts in plain candle operations.

use candle_core::{DType, Tensor};
use kvlodge_kernels::Choice;

use crate::decoder::Experts;

/// `run` takes an expert's rows through it, into float32.
pub(super) fn mix(
    input: &Tensor,
    experts: &Experts,
    choices: &[Choice],
    run: impl Fn(usize, &Tensor) -> candle_core::Result<Tensor>,
) -> candle_core::Result<Tensor> {
    let mut members = vec![Vec::new(); experts.count];
    for (index, choice) in choices.iter().enumerate() {
        members[choice.expert].push(index);
    }

    // A row for each choice, one expert's after another's.
    let (top_k, device) = (experts.rule.top_k, input.device());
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
