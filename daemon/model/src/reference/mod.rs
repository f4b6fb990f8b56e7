//! The decoder in plain candle operations: the reference, and the back end of processors without a kernel set.
//!
//! A matrix library picks its order of summation by the operands' shapes. So that a row's bits do not depend on its
//! batch, every product here has a shape that the model and the row's position alone decide.

mod experts;
mod int8;
mod pass;
mod weights;

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use kvlodge_backend::{Backend, BackendError, BlockId, LogitSink, Run, Shape};
use kvlodge_kernels::KvDtype;

use self::pass::Pass;
pub(crate) use self::weights::ReferenceAdapter;
use self::weights::TensorLoader;
use crate::decoder::{Decoder, Pool};
use crate::error::Result;
use crate::forward::forward;
use crate::key_offsets::{KeyOffsets, key_offsets};
use crate::step;
use crate::weights::{Loaded, StoredWeights};

const DEVICE: &Device = &Device::Cpu;
/// Rows are multiplied this many at a time, padded if need be.
const TILE_ROWS: usize = 16;

pub(crate) struct ReferenceBackend {
    decoder: Arc<Decoder>,
    shape: Shape,
    weights: Loaded<TensorLoader>,
    dtype: KvDtype,
    key_offsets: KeyOffsets,
    /// For each pool, each of its layers and each slot, the key heads and then the value heads.
    pools: Vec<Vec<Tensor>>,
}

impl ReferenceBackend {
    pub fn load(decoder: Arc<Decoder>, stored: &StoredWeights, shape: Shape, dtype: KvDtype) -> Result<Self> {
        let layers = |&Pool { heads, layers }: &Pool| {
            let (element, width) = match dtype {
                KvDtype::Bf16 => (DType::BF16, heads.size),
                KvDtype::Int8 => (DType::U8, heads.size + int8::SCALE_BYTES),
            };
            let layer_shape = (shape.blocks * shape.block_size, 2 * heads.kv, width);
            (0..layers).map(|_| Tensor::zeros(layer_shape, element, DEVICE)).collect::<Result<Vec<_>, _>>()
        };
        let pools = decoder.pools.iter().map(layers).collect::<Result<_, _>>()?;
        let key_offsets = key_offsets(&decoder, stored, dtype)?;
        Ok(Self { decoder, shape, weights: stored.load(&TensorLoader, 1)?, dtype, key_offsets, pools })
    }
}

fn failed(error: impl ToString) -> BackendError {
    BackendError(error.to_string())
}

impl Backend for ReferenceBackend {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn copy(&mut self, from: BlockId, to: BlockId, slots: usize) -> Result<(), BackendError> {
        let [from, to] = step::copy_starts(from, to, slots, self.shape)?;
        let copy = |layer: &Tensor| layer.slice_set(&layer.narrow(0, from, slots)?.force_contiguous()?, 0, to);
        self.pools.iter().flatten().try_for_each(copy).map_err(failed)
    }

    fn export(&self, block: BlockId) -> Result<Vec<u8>, BackendError> {
        let slots = step::slots(block, self.shape)?;
        let mut bytes = Vec::new();
        let write = |layer: &Tensor| layer.narrow(0, slots.start, slots.len())?.write_bytes(&mut bytes);
        self.pools.iter().flatten().try_for_each(write).map_err(failed)?;
        Ok(bytes)
    }

    fn import(&mut self, block: BlockId, bytes: &[u8]) -> Result<(), BackendError> {
        step::check_import(bytes, self.shape, &self.decoder, self.dtype)?;
        let slots = step::slots(block, self.shape)?;
        let mut left = bytes;
        let write = |layer: &Tensor| {
            let (_, heads, width) = layer.dims3()?;
            let (own, rest) = left.split_at(slots.len() * heads * width * layer.dtype().size_in_bytes());
            left = rest;
            let shape = [slots.len(), heads, width];
            layer.slice_set(&Tensor::from_raw_buffer(own, layer.dtype(), &shape, DEVICE)?, 0, slots.start)
        };
        self.pools.iter().flatten().try_for_each(write).map_err(failed)
    }

    fn forward(&mut self, runs: &[Run], logits: &mut LogitSink) -> Result<(), BackendError> {
        step::check_runs(runs, self.shape, self.decoder.hidden, |_: &ReferenceAdapter| true)?;
        let outcome = step::passes(runs, step::PASS_ROWS, &mut Vec::new(), |rows| {
            forward(&self.decoder, &mut Pass::new(self, runs, rows, logits)?)
        });
        outcome.map_err(failed)
    }
}
