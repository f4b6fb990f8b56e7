//! A model's weights in GPU memory.

use candle_core::{Device, Tensor};
use half::bf16;
use half::slice::HalfFloatSliceExt;

use crate::error::Result;
use crate::stage::Stage;
use crate::weights::{Gains, Stored, Weights};

/// A stage's projections, one below the other.
pub(super) struct Linear {
    pub weight: Tensor,
    /// One column.
    pub bias: Option<Tensor>,
}

pub(super) struct Layer {
    pub attention_gain: Tensor,
    pub feed_forward_gain: Tensor,
    pub head_gains: Option<Tensor>,
    /// One for each [`Stage`].
    pub stages: Vec<Linear>,
}

pub(super) struct Resident {
    pub embedding: Tensor,
    pub layers: Vec<Layer>,
    pub final_gain: Tensor,
    pub head: Tensor,
    pub frequencies: Tensor,
}

impl Resident {
    pub fn load(weights: Weights, device: &Device) -> Result<Self> {
        let embedding = stacked(weights, &[weights.embedding()], device)?;
        Ok(Self {
            head: weights.head().map_or(Ok(embedding.clone()), |head| stacked(weights, &[head], device))?,
            embedding,
            layers: (0..weights.architecture.layers())
                .map(|index| layer(weights, index, device))
                .collect::<Result<_>>()?,
            final_gain: Tensor::new(weights.final_gain()?, device)?,
            frequencies: Tensor::new(&weights.architecture.rotary.frequencies[..], device)?,
        })
    }
}

fn layer(weights: Weights, index: usize, device: &Device) -> Result<Layer> {
    let linear = |stage: &Stage| {
        let stored: Vec<_> = stage.projections().iter().map(|&which| weights.projection(index, which)).collect();
        let biases = stage.projections().iter().map(|&which| weights.bias(index, which));
        let bias = biases.collect::<Result<Option<Vec<_>>>>()?.map(|parts| matrix(&parts.concat(), 1, device));
        Ok(Linear { weight: stacked(weights, &stored, device)?, bias: bias.transpose()? })
    };
    let Gains { attention, feed_forward, heads } = weights.gains(index)?;
    Ok(Layer {
        attention_gain: Tensor::new(attention, device)?,
        feed_forward_gain: Tensor::new(feed_forward, device)?,
        head_gains: heads.map(|gains| Tensor::new(gains.to_vec(), device)).transpose()?,
        stages: Stage::ALL.iter().map(linear).collect::<Result<_>>()?,
    })
}

/// Goes a band at a time, so that the host never holds a whole matrix.
fn stacked(weights: Weights, parts: &[Stored], device: &Device) -> Result<Tensor> {
    let (rows, columns) = (parts.iter().map(|part| part.shape[0]).sum::<usize>(), parts[0].shape[1]);
    let (all, mut above) = (Tensor::zeros((rows, columns), candle_core::DType::BF16, device)?, 0);
    for Stored { name, shape } in parts {
        weights.source.bands(name, *shape, &mut |first, band| {
            Ok(all.slice_set(&matrix(band, columns, device)?, 0, above + first)?)
        })?;
        above += shape[0];
    }
    Ok(all)
}

pub(super) fn matrix(values: &[f32], columns: usize, device: &Device) -> candle_core::Result<Tensor> {
    let mut rounded = vec![bf16::ZERO; values.len()];
    rounded.convert_from_f32_slice(values);
    Tensor::from_vec(rounded, (values.len() / columns, columns), device)
}
