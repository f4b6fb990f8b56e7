//! The operations, and the choice between their fused and portable forms.

mod adapters;
mod attention;
mod copy;
mod experts;
mod multiply;
mod pick;
mod rotary;
mod rows;

use std::fmt;

use candle_core::{DType, Result, Tensor, bail};

pub use self::adapters::{Adapted, AdaptedProduct, LowRank};
pub use self::experts::{Experts, ExpertsScratch, ExpertsShape, Routed};
pub use self::multiply::Write;
pub use self::pick::Picks;
pub use self::rotary::Rotation;
use crate::plan::TILE_QUERIES;
use crate::{Gpu, Heads};

/// `ROW_THREADS` and `REDUCE_BYTES` of the kernels.
const ROW_THREADS: u32 = 512;
const REDUCE_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernel {
    /// cuBLAS, adding in place.
    Multiply,
    Norm,
    Rotary,
    Attention,
    Activation,
    Copy,
    Sampling,
    Adapters,
    Experts,
}

impl Kernel {
    pub const ALL: &[Self] = &[
        Self::Multiply,
        Self::Norm,
        Self::Rotary,
        Self::Attention,
        Self::Activation,
        Self::Copy,
        Self::Sampling,
        Self::Adapters,
        Self::Experts,
    ];

    /// Whether the fused form exists for a model's shape.
    pub(crate) fn suits(self, heads: Heads, intermediate: usize) -> bool {
        match self {
            Self::Attention => [64, 128].contains(&heads.size) && heads.group() <= TILE_QUERIES,
            Self::Activation => intermediate.is_multiple_of(8),
            Self::Copy => heads.line_width().is_multiple_of(8),
            _ => true,
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Runs operations for one model's shape. Nothing here waits for the GPU but [`Picks::wait`], and portable sampling and experts.
#[derive(Clone)]
pub struct Ops {
    pub(crate) gpu: Gpu,
    pub(crate) heads: Heads,
    fused: Vec<Kernel>,
}

impl Ops {
    /// Those of `fused` that suit the shape run fused, and all else in portable form.
    pub fn new(gpu: &Gpu, heads: Heads, intermediate: usize, fused: &[Kernel]) -> Result<Self> {
        if heads.queries == 0 || !heads.queries.is_multiple_of(heads.kv) || !heads.size.is_multiple_of(2) {
            bail!("cannot attend with {heads:?}");
        }
        let fused = fused.iter().copied().filter(|kernel| kernel.suits(heads, intermediate)).collect();
        Ok(Self { gpu: gpu.clone(), heads, fused })
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn is_fused(&self, kernel: Kernel) -> bool {
        self.fused.contains(&kernel)
    }
}

/// Working memory of the fused kernels.
pub struct Scratch {
    pub(crate) heads: Heads,
    pub(crate) partials: Tensor,
    log_sums: Tensor,
    candidates: Tensor,
}

impl Scratch {
    /// For so many partial rows of attention, and so many rows of logits at a time.
    pub fn new(ops: &Ops, partials: usize, logit_rows: usize, vocabulary: usize) -> Result<Self> {
        let heads = ops.heads;
        let device = ops.gpu.device();
        Ok(Self {
            heads,
            partials: Tensor::zeros((partials, heads.queries * heads.size), DType::F32, device)?,
            log_sums: Tensor::zeros((partials, heads.queries), DType::F32, device)?,
            candidates: Tensor::zeros((logit_rows, vocabulary), DType::I64, device)?,
        })
    }

    pub fn bytes(heads: Heads, partials: usize, logit_rows: usize, vocabulary: usize) -> usize {
        partials * heads.queries * (heads.size + 1) * size_of::<f32>() + logit_rows * vocabulary * size_of::<i64>()
    }
}

/// The kernels trust sizes, so each operation checks them first.
fn expect(tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
    if tensor.dtype() != dtype || tensor.dims() != shape {
        bail!("expected {dtype:?} {shape:?}, not {:?} {:?}", tensor.dtype(), tensor.dims());
    }
    Ok(())
}

/// Replaces all of `out`, in place.
fn store(out: &Tensor, values: &Tensor) -> Result<()> {
    out.slice_set(&values.to_dtype(out.dtype())?.contiguous()?.reshape(out.shape())?, 0, 0)
}
