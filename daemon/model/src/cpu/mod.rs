//! The decoder on kvlodge's own CPU kernels.

mod adapter;
mod parts;
mod pass;
mod weights;
mod workspace;

use std::sync::Arc;

use kvlodge_backend::{Backend, BackendError, BlockId, LogitSink, Run, Shape};
use kvlodge_kernels::{Cpu, KvDtype};

pub(crate) use self::adapter::CpuAdapter;
use self::pass::Pass;
pub(crate) use self::weights::Packer;
use self::workspace::Workspace;
use crate::decoder::Decoder;
use crate::error::{Error, Result};
use crate::forward::forward;
use crate::key_offsets::key_offsets;
use crate::step::{self, PASS_ROWS, Row};
use crate::weights::{Loaded, StoredWeights};

pub(crate) struct CpuBackend {
    decoder: Arc<Decoder>,
    shape: Shape,
    weights: Loaded<Packer>,
    /// By layer.
    key_offsets: Vec<Vec<f32>>,
    workspace: Workspace,
    rows: Vec<Row>,
}

impl CpuBackend {
    pub fn load(
        decoder: Arc<Decoder>,
        stored: &StoredWeights,
        shape: Shape,
        dtype: KvDtype,
        cpu: Cpu,
        threads: usize,
    ) -> Result<Self> {
        let packing = cpu.packing();
        let workspace = Workspace::new(cpu, &decoder, shape, dtype)
            .map_err(|error| Error::Options(format!("cannot set aside the KV pool and working memory: {error}")))?;
        let weights = stored.load(&Packer::new(packing, stored)?, threads)?;
        let key_offsets = key_offsets(&decoder, stored, dtype)?;
        Ok(Self { decoder, shape, weights, key_offsets, workspace, rows: Vec::with_capacity(PASS_ROWS) })
    }
}

impl Backend for CpuBackend {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn copy(&mut self, from: BlockId, to: BlockId, slots: usize) -> Result<(), BackendError> {
        let [from, to] = step::copy_starts(from, to, slots, self.shape)?;
        self.workspace.pool.copy(from, to, slots);
        Ok(())
    }

    fn export(&self, block: BlockId) -> Result<Vec<u8>, BackendError> {
        let pool = &self.workspace.pool;
        let mut bytes = Vec::with_capacity(self.shape.block_size * self.decoder.kv_bytes_per_token(pool.dtype()));
        pool.export(step::slots(block, self.shape)?, &mut bytes);
        Ok(bytes)
    }

    fn export_reusing(&self, blocks: &[BlockId], mut spare: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, BackendError> {
        let export = |&block| {
            let Some(mut bytes) = spare.pop() else { return self.export(block) };
            bytes.clear();
            self.workspace.pool.export(step::slots(block, self.shape)?, &mut bytes);
            Ok(bytes)
        };
        blocks.iter().map(export).collect()
    }

    fn import(&mut self, block: BlockId, bytes: &[u8]) -> Result<(), BackendError> {
        step::check_import(bytes, self.shape, &self.decoder, self.workspace.pool.dtype())?;
        self.workspace.pool.import(step::slots(block, self.shape)?, bytes);
        Ok(())
    }

    fn forward(&mut self, runs: &[Run], sink: &mut LogitSink) -> Result<(), BackendError> {
        let packing = self.workspace.cpu.packing();
        step::check_runs(runs, self.shape, self.decoder.hidden, |adapter: &CpuAdapter| adapter.packing == packing)?;
        let Self { decoder, weights, key_offsets, workspace, rows, .. } = self;
        let outcome = step::passes(runs, PASS_ROWS, rows, |rows| {
            forward(decoder, &mut Pass { decoder, weights, key_offsets, workspace, runs, rows, sink })
        });
        outcome.map_err(|error| BackendError(error.to_string()))
    }
}
