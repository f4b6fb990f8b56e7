//! A model's weights in GPU memory.

use candle_core::{DType, Device, Tensor};
use half::bf16;
use half::slice::HalfFloatSliceExt;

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
    pub gate_up: Vec<Matrix>,
    pub down: Vec<Matrix>,
}

pub(super) struct Uploader(pub Device);

impl Loader for Uploader {
    type Matrix = Matrix;
    type Gain = Tensor;
    type Experts = Experts;

    /// Goes a band at a time, so that the host never holds a whole matrix.
    fn matrix(&self, stored: &StoredLinear) -> Result<Matrix> {
        let linear = stored.linear;
        let weight = Tensor::zeros((linear.outputs(), linear.inputs), DType::BF16, &self.0)?;
        stored.bands(|first, band| Ok(weight.slice_set(&upload(band, linear.inputs, &self.0)?, 0, first)?))?;
        let bias = if linear.has_bias { Some(upload(&stored.bias()?, 1, &self.0)?) } else { None };
        Ok(Matrix { weight, bias })
    }

    fn gain(&self, values: Vec<f32>) -> Result<Tensor> {
        Ok(Tensor::new(values, &self.0)?)
    }

    fn experts(&self, stored: &StoredExperts) -> Result<Experts> {
        Ok(Experts {
            router: self.matrix(&stored.router)?,
            gate_up: stored.gate_ups().map(|stored| self.matrix(&stored)).collect::<Result<_>>()?,
            down: stored.downs().map(|stored| self.matrix(&stored)).collect::<Result<_>>()?,
        })
    }
}

/// Rows of so many columns, in bf16.
pub(super) fn upload(values: &[f32], columns: usize, device: &Device) -> candle_core::Result<Tensor> {
    let mut rounded = vec![bf16::ZERO; values.len()];
    rounded.convert_from_f32_slice(values);
    Tensor::from_vec(rounded, (values.len() / columns, columns), device)
}
