//! A model's weights in GPU memory.

use candle_core::{DType, Device, Tensor};
use half::bf16;
use half::slice::HalfFloatSliceExt;

use crate::decoder::Linear;
use crate::error::Result;
use crate::weights::{Loader, StoredExperts, StoredLinear};

/// A product's modules, one below the other.
pub(super) struct Matrix {
    pub weight: Tensor,
    /// One column.
    pub bias: Option<Tensor>,
}

pub(super) struct Experts {
    pub router: Matrix,
    pub stacks: kvlodge_cuda::Experts,
}

pub(super) struct Uploader(pub Device);

impl Loader for Uploader {
    type Matrix = Matrix;
    type Gain = Tensor;
    type Experts = Experts;

    fn matrix(&self, stored: &StoredLinear) -> Result<Matrix> {
        let linear = stored.linear;
        let weight = Tensor::zeros((linear.outputs(), linear.inputs), DType::BF16, &self.0)?;
        fill(&weight, stored)?;
        let bias = if linear.has_bias { Some(upload(&stored.bias()?, 1, &self.0)?) } else { None };
        let bias = bias.map(|bias| in_order(linear, bias)).transpose()?;
        Ok(Matrix { weight: in_order(linear, weight)?, bias })
    }

    fn gain(&self, values: Vec<f32>) -> Result<Tensor> {
        Ok(Tensor::new(values, &self.0)?)
    }

    fn experts(&self, stored: &StoredExperts) -> Result<Experts> {
        let (gate_up, gate_up_biases) = self.stack(&stored.gate_ups().collect::<Vec<_>>())?;
        let (down, down_biases) = self.stack(&stored.downs().collect::<Vec<_>>())?;
        let stacks = kvlodge_cuda::Experts { gate_up, down, gate_up_biases, down_biases };
        Ok(Experts { router: self.matrix(&stored.router)?, stacks })
    }
}

impl Uploader {
    /// At least one matrix, and their biases if they have any.
    fn stack(&self, matrices: &[StoredLinear]) -> Result<(Tensor, Option<Tensor>)> {
        let linear = matrices[0].linear;
        let stack = Tensor::zeros((matrices.len(), linear.outputs(), linear.inputs), DType::BF16, &self.0)?;
        for (index, stored) in matrices.iter().enumerate() {
            fill(&stack.get(index)?, stored)?;
        }
        let biases = matrices.iter().map(StoredLinear::bias).collect::<Result<Vec<_>>>()?;
        Ok((stack, linear.has_bias.then(|| Tensor::new(biases, &self.0)).transpose()?))
    }
}

/// Puts a row for each of the modules' outputs in the order in which the product gives them.
pub(super) fn in_order(linear: &Linear, rows: Tensor) -> candle_core::Result<Tensor> {
    let Some(outputs) = linear.reordered_outputs() else { return Ok(rows) };
    rows.index_select(&Tensor::new(outputs, rows.device())?, 0)
}

/// Goes a band at a time, so that the host never holds a whole matrix.
fn fill(weight: &Tensor, stored: &StoredLinear) -> Result<()> {
    stored.bands(|first, band| Ok(weight.slice_set(&upload(band, stored.linear.inputs, weight.device())?, 0, first)?))
}

/// Rows of so many columns, in bf16.
pub(super) fn upload(values: &[f32], columns: usize, device: &Device) -> candle_core::Result<Tensor> {
    let mut rounded = vec![bf16::ZERO; values.len()];
    rounded.convert_from_f32_slice(values);
    Tensor::from_vec(rounded, (values.len() / columns, columns), device)
}
