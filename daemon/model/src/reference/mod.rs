//! The decoder in plain candle operations: the reference, and the back end of processors without a kernel set.
//!
//! A matrix library picks its order of summation by the operands' shapes. So that a row's bits do not depend on its
//! batch, every product here has a shape that the model and the row's position alone decide.

mod experts;
mod int8;
mod pass;
mod pool;
mod weights;

use std::sync::Arc;

use candle_core::Device;
use kvlodge_backend::{Backend, BackendError, BlockId, LogitSink, Run, Shape, States};
use kvlodge_kernels::KvDtype;

use self::pass::Pass;
use self::pool::Pool;
pub(crate) use self::weights::ReferenceAdapter;
use self::weights::TensorLoader;
use crate::decoder::Decoder;
use crate::error::Result;
use crate::forward::forward;
use crate::key_offsets::{KeyOffsets, key_offsets};
use crate::layout::Layout;
use crate::options::Quantization;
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
    pool: Pool,
}

impl ReferenceBackend {
    pub fn load(
        decoder: Arc<Decoder>,
        stored: &StoredWeights,
        shape: Shape,
        layout: Layout,
        quantization: Quantization,
    ) -> Result<Self> {
        let dtype = layout.dtype;
        let pool = Pool::new(layout, shape.blocks);
        let key_offsets = key_offsets(&decoder, stored, dtype)?;
        let loader = TensorLoader { is_int4: quantization == Quantization::Int4 };
        Ok(Self { decoder, shape, weights: stored.load(&loader, 1)?, dtype, key_offsets, pool })
    }
}

fn failed(error: impl ToString) -> BackendError {
    BackendError(error.to_string())
}

impl Backend for ReferenceBackend {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn states(&self) -> States {
        self.pool.layout.states()
    }

    fn copy(&mut self, from: BlockId, to: BlockId, slots: usize) -> Result<(), BackendError> {
        step::copy_starts(from, to, slots, self.shape)?;
        self.pool.copy(from, to);
        Ok(())
    }

    fn export(&self, block: BlockId) -> Result<Vec<u8>, BackendError> {
        step::slots(block, self.shape)?;
        Ok(self.pool.export(block))
    }

    fn import(&mut self, block: BlockId, bytes: &[u8]) -> Result<(), BackendError> {
        step::check_import(bytes, &self.pool.layout)?;
        step::slots(block, self.shape)?;
        self.pool.import(block, bytes);
        Ok(())
    }

    fn forward(&mut self, runs: &[Run], logits: &mut LogitSink) -> Result<(), BackendError> {
        step::check_runs(runs, self.shape, self.states(), self.decoder.hidden, |_: &ReferenceAdapter| true)?;
        let layout = &self.pool.layout;
        let begun: Vec<_> =
            runs.iter().flat_map(|run| layout.begun_blocks(run)).filter(|_| !layout.is_plain()).collect();
        for block in begun {
            self.pool.import(block, &vec![0; self.pool.layout.block_bytes()]);
        }
        let outcome = step::passes(runs, step::PASS_ROWS, &mut Vec::new(), |rows| {
            forward(&self.decoder, &mut Pass::new(self, runs, rows, logits)?)
        });
        outcome.map_err(failed)
    }
}
