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
use crate::key_offsets::{KeyOffsets, key_offsets};
use crate::step::{self, PASS_ROWS, Row};
use crate::weights::{Loaded, StoredWeights};

pub(crate) struct CpuBackend {
    decoder: Arc<Decoder>,
    shape: Shape,
    weights: Loaded<Packer>,
    dtype: KvDtype,
    key_offsets: KeyOffsets,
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
        Ok(Self { decoder, shape, weights, dtype, key_offsets, workspace, rows: Vec::with_capacity(PASS_ROWS) })
    }

    fn export_into(&self, block: BlockId, mut bytes: Vec<u8>) -> Result<Vec<u8>, BackendError> {
        bytes.clear();
        bytes.reserve_exact(self.shape.block_size * self.decoder.kv_bytes_per_token(self.dtype));
        for cache in &self.workspace.caches {
            cache.pool.export(step::slots(block, self.shape)?, &mut bytes);
        }
        Ok(bytes)
    }
}

impl Backend for CpuBackend {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn copy(&mut self, from: BlockId, to: BlockId, slots: usize) -> Result<(), BackendError> {
        let [from, to] = step::copy_starts(from, to, slots, self.shape)?;
        for cache in &mut self.workspace.caches {
            cache.pool.copy(from, to, slots);
        }
        Ok(())
    }

    fn export(&self, block: BlockId) -> Result<Vec<u8>, BackendError> {
        self.export_into(block, Vec::new())
    }

    fn export_reusing(&self, blocks: &[BlockId], mut spare: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, BackendError> {
        blocks.iter().map(|&block| self.export_into(block, spare.pop().unwrap_or_default())).collect()
    }

    fn import(&mut self, block: BlockId, bytes: &[u8]) -> Result<(), BackendError> {
        step::check_import(bytes, self.shape, &self.decoder, self.dtype)?;
        let mut left = bytes;
        for (cache, pool) in self.workspace.caches.iter_mut().zip(&self.decoder.pools) {
            let (own, rest) = left.split_at(self.shape.block_size * pool.bytes_per_token(self.dtype));
            cache.pool.import(step::slots(block, self.shape)?, own);
            left = rest;
        }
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
