//! Everything large that a step writes, set aside once.

use candle_core::{DType, Result, Tensor};
use kvlodge_cuda::{Ops, Scratch};

use super::{GPU_STEP_TOKENS, heads};
use crate::decoder::Decoder;
use crate::lora::most_fused_ranks;

/// The most rows of logits that are held at a time.
pub(super) const LOGIT_ROWS: usize = 256;
const PARTIALS: usize = 2 * GPU_STEP_TOKENS;

#[derive(Clone, Copy)]
pub(super) enum Buffer {
    Residual,
    Normal,
    Qkv,
    Queries,
    Attended,
    GateUp,
    Gated,
    /// What an adapter reduces a product's input to.
    Reduced,
    /// A column of ones, whose product with a bias adds it to every row.
    Ones,
    /// An expert's results.
    Results,
    Logits,
}

pub(super) struct Workspace {
    /// One for each [`Buffer`], with no shape.
    buffers: Vec<Tensor>,
    pub scratch: Scratch,
}

impl Workspace {
    /// In the order of [`Buffer`].
    fn lengths(decoder: &Decoder) -> [(usize, DType); 11] {
        let Decoder { hidden, heads, vocabulary, .. } = *decoder;
        let intermediate = decoder.widest_mlp().max(decoder.widest_expert());
        let rows = |width: usize| GPU_STEP_TOKENS * width;
        [
            (rows(hidden), DType::F32),
            (rows(hidden), DType::BF16),
            (rows((heads.queries + 2 * heads.kv) * heads.size), DType::F32),
            (rows(heads.queries * heads.size), DType::BF16),
            (rows(heads.queries * heads.size), DType::BF16),
            (rows(2 * intermediate), DType::BF16),
            (rows(intermediate), DType::BF16),
            (rows(most_fused_ranks(decoder)), DType::BF16),
            (rows(1), DType::BF16),
            (rows(if decoder.experts.is_empty() { 1 } else { hidden }), DType::F32),
            (LOGIT_ROWS * vocabulary, DType::F32),
        ]
    }

    pub fn bytes(decoder: &Decoder) -> u64 {
        let buffers = Self::lengths(decoder).map(|(len, dtype)| len * dtype.size_in_bytes());
        let scratch = Scratch::bytes(heads(decoder), PARTIALS, LOGIT_ROWS, decoder.vocabulary);
        // Portable operations make copies of the widest rows in f32, and hold the result of each choice of expert.
        let top_k = decoder.experts.iter().map(|experts| experts.top_k).max().unwrap_or(0);
        let copies = 5 * buffers[Buffer::GateUp as usize] + (top_k + 5) * buffers[Buffer::Results as usize];
        (buffers.iter().sum::<usize>() + scratch + copies) as u64
    }

    pub fn new(ops: &Ops, decoder: &Decoder) -> Result<Self> {
        let zeros = |&(len, dtype): &(usize, DType)| Tensor::zeros(len, dtype, ops.gpu().device());
        let mut buffers = Self::lengths(decoder).iter().map(zeros).collect::<Result<Vec<_>>>()?;
        buffers[Buffer::Ones as usize] = buffers[Buffer::Ones as usize].ones_like()?;
        Ok(Self { buffers, scratch: Scratch::new(ops, PARTIALS, LOGIT_ROWS, decoder.vocabulary)? })
    }

    /// The start of a buffer, as a matrix.
    pub fn rows(&self, buffer: Buffer, count: usize, width: usize) -> Result<Tensor> {
        self.buffers[buffer as usize].narrow(0, 0, count * width)?.reshape((count, width))
    }
}
