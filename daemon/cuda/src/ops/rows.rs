//! The norms and the activation.

use candle_core::{DType, Result, Tensor, bail};
use candle_nn::ops::{rms_norm, sigmoid};
use kvlodge_kernels::Activation;

use super::{Kernel, Ops, REDUCE_BYTES, ROW_THREADS, expect, store};
use crate::driver::{Launch, int};

/// The columns of a matrix from one on.
#[derive(Clone, Copy)]
pub struct Columns<'a> {
    pub matrix: &'a Tensor,
    pub first: usize,
}

impl Ops {
    /// The RMS norm of rows in f32, into bf16.
    pub fn normalize(&self, rows: &Tensor, gain: &Tensor, epsilon: f32, out: &Tensor) -> Result<()> {
        expect(out, DType::BF16, rows.dims())?;
        if !self.is_fused(Kernel::Norm) {
            return store(out, &rms_norm(rows, gain, epsilon)?);
        }
        self.launch_norm("normalize", rows, gain, epsilon, out)
    }

    /// Adds the RMS norm of rows to `sums`, both in f32, and leaves zeros in the rows.
    pub fn add_normalized(&self, rows: &Tensor, gain: &Tensor, epsilon: f32, sums: &Tensor) -> Result<()> {
        expect(sums, DType::F32, rows.dims())?;
        if !self.is_fused(Kernel::Norm) {
            store(sums, &(sums + rms_norm(rows, gain, epsilon)?)?)?;
            return store(rows, &rows.zeros_like()?);
        }
        self.launch_norm("add_normalized", rows, gain, epsilon, sums)
    }

    /// `out` has been checked.
    fn launch_norm(
        &self,
        kernel: &'static str,
        rows: &Tensor,
        gain: &Tensor,
        epsilon: f32,
        out: &Tensor,
    ) -> Result<()> {
        let (count, width) = rows.dims2()?;
        expect(rows, DType::F32, &[count, width])?;
        expect(gain, DType::F32, &[width])?;
        let launch = Launch { kernel, blocks: count, threads: ROW_THREADS, shared_bytes: REDUCE_BYTES };
        // SAFETY: the sizes and types are checked above.
        unsafe { self.gpu.launch(launch, &[rows, gain, out], &[width], &[epsilon]) }
    }

    /// The first columns of `gates` gate those of `ups`, as many as `out` has. All are in bf16.
    pub fn activate(&self, activation: Activation, gates: &Tensor, ups: Columns, out: &Tensor) -> Result<()> {
        let (count, width) = out.dims2()?;
        let gate_stride = gates.dim(1)?;
        let up_stride = ups.matrix.dim(1)?;
        expect(gates, DType::BF16, &[count, gate_stride])?;
        expect(ups.matrix, DType::BF16, &[count, up_stride])?;
        expect(out, DType::BF16, &[count, width])?;
        if gate_stride < width || up_stride < ups.first + width {
            bail!("an activation reaches past its rows");
        }
        let ints = [count, width, gate_stride, up_stride, ups.first];
        if !self.is_fused(Kernel::Activation) || !ints[1..].iter().all(|columns| columns.is_multiple_of(8)) {
            let widened = |matrix: &Tensor, first| matrix.narrow(1, first, width)?.to_dtype(DType::F32);
            return store(out, &gated(activation, &widened(gates, 0)?, &widened(ups.matrix, ups.first)?)?);
        }
        let blocks = (int(count * width)? as usize / 8).div_ceil(ROW_THREADS as usize);
        let launch = Launch { kernel: "activate", blocks, threads: ROW_THREADS, shared_bytes: 0 };
        // SAFETY: the sizes and types are checked above, and all rows begin on a vector of eight.
        unsafe { self.gpu.launch(launch, &[gates, ups.matrix, out], &ints, &coefficients(activation)) }
    }
}

/// The kernels' `Activation`.
pub(super) fn coefficients(activation: Activation) -> [f32; 4] {
    // `tanh(x) = 2 sigmoid(2x) - 1`.
    let gelu = (8.0 / std::f32::consts::PI).sqrt();
    match activation {
        Activation::Silu => [1.0, 0.0, f32::INFINITY, 0.0],
        Activation::Gelu => [gelu, 0.044715 * gelu, f32::INFINITY, 0.0],
        // So steep a sigmoid is a step.
        Activation::SquaredRelu => [1e20, 0.0, f32::INFINITY, 0.0],
        Activation::Clamped { alpha, limit } => [alpha, 0.0, limit, 1.0],
    }
}

/// In portable form.
pub(super) fn gated(activation: Activation, gates: &Tensor, ups: &Tensor) -> Result<Tensor> {
    match activation {
        Activation::Silu => gates.silu()? * ups,
        Activation::Gelu => gates.gelu()? * ups,
        Activation::SquaredRelu => gates.relu()? * ups,
        Activation::Clamped { alpha, limit } => {
            let gates = gates.minimum(limit)?;
            (sigmoid(&(&gates * f64::from(alpha))?)? * gates)? * (ups.clamp(-limit, limit)? + 1.0)?
        }
    }
}
