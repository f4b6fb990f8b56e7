//! The norm and the activation.

use candle_core::{DType, Result, Tensor};
use candle_nn::ops::rms_norm;

use super::{Kernel, Ops, REDUCE_BYTES, ROW_THREADS, expect, store};
use crate::driver::{Launch, int};

impl Ops {
    /// The RMS norm of rows in f32, into bf16.
    pub fn normalize(&self, rows: &Tensor, gain: &Tensor, epsilon: f32, out: &Tensor) -> Result<()> {
        let (count, width) = rows.dims2()?;
        expect(rows, DType::F32, &[count, width])?;
        expect(gain, DType::F32, &[width])?;
        expect(out, DType::BF16, &[count, width])?;
        if !self.is_fused(Kernel::Norm) {
            return store(out, &rms_norm(rows, gain, epsilon)?);
        }
        let launch = Launch { kernel: "normalize", blocks: count, threads: ROW_THREADS, shared_bytes: REDUCE_BYTES };
        // SAFETY: the sizes and types are checked above.
        unsafe { self.gpu.launch(launch, &[rows, gain, out], &[width], &[epsilon]) }
    }

    /// SiLU of each row's first half, times its second half.
    pub fn activate(&self, gate_up: &Tensor, out: &Tensor) -> Result<()> {
        let (count, width) = out.dims2()?;
        expect(gate_up, DType::BF16, &[count, 2 * width])?;
        expect(out, DType::BF16, &[count, width])?;
        if !self.is_fused(Kernel::Activation) || !Kernel::Activation.suits(self.heads, width) {
            let half = |start| gate_up.narrow(1, start, width)?.to_dtype(DType::F32);
            return store(out, &(half(0)?.silu()? * half(width)?)?);
        }
        let blocks = (int(count * width)? as usize / 8).div_ceil(ROW_THREADS as usize);
        let launch = Launch { kernel: "activate", blocks, threads: ROW_THREADS, shared_bytes: 0 };
        // SAFETY: the sizes and types are checked above, and the kernel suits only whole vectors of eight.
        unsafe { self.gpu.launch(launch, &[gate_up, out], &[count, width], &[]) }
    }
}
