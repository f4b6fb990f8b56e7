//! The decoder on kvlodge's own CPU kernels.

mod adapter;
mod layout;
mod packed;
mod pass;

pub(crate) use adapter::TunedAdapter;
use kvlodge_backend::{Backend, BackendError, BlockId, LogitSink, Run, Shape};
use kvlodge_kernels::Cpu;

use self::packed::Packed;
use self::pass::{Pass, Workspace};
use crate::architecture::Architecture;
use crate::error::{Error, Result};
use crate::step::{self, PASS_ROWS, Row};
use crate::weights::Weights;

pub(crate) struct Tuned {
    architecture: Architecture,
    shape: Shape,
    weights: Packed,
    workspace: Workspace,
    rows: Vec<Row>,
}

impl Tuned {
    pub fn load(weights: Weights, shape: Shape, cpu: Cpu, threads: usize) -> Result<Self> {
        let (architecture, packing) = (weights.architecture.clone(), cpu.packing());
        let workspace = Workspace::new(cpu, &architecture, shape)
            .map_err(|error| Error::Options(format!("cannot set aside the KV pool and working memory: {error}")))?;
        let weights = Packed::load(weights, packing, threads)?;
        Ok(Self { architecture, shape, weights, workspace, rows: Vec::with_capacity(PASS_ROWS) })
    }
}

impl Backend for Tuned {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn copy(&mut self, from: BlockId, to: BlockId, slots: usize) -> Result<(), BackendError> {
        let [from, to] = step::copy_starts(from, to, slots, self.shape)?;
        self.workspace.pool.copy(from, to, slots);
        Ok(())
    }

    fn export(&self, block: BlockId) -> Result<Vec<u8>, BackendError> {
        let mut bytes = Vec::with_capacity(self.shape.block_size * self.architecture.kv_bytes_per_token());
        self.workspace.pool.export(step::slots(block, self.shape)?, &mut bytes);
        Ok(bytes)
    }

    fn import(&mut self, block: BlockId, bytes: &[u8]) -> Result<(), BackendError> {
        step::check_import(bytes, self.shape, &self.architecture)?;
        self.workspace.pool.import(step::slots(block, self.shape)?, bytes);
        Ok(())
    }

    fn forward(&mut self, runs: &[Run], logits: &mut LogitSink) -> Result<(), BackendError> {
        let packing = self.workspace.cpu.packing();
        step::check_runs(runs, self.shape, self.architecture.hidden, |adapter: &TunedAdapter| {
            adapter.packing == packing
        })?;
        let Self { architecture, weights, workspace, rows, .. } = self;
        step::passes(runs, PASS_ROWS, rows, |rows| {
            Pass { architecture, weights, workspace, runs, rows }.run(logits);
            Ok(())
        })
    }
}
