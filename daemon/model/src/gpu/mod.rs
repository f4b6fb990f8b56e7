//! The decoder on a GPU.

mod adapter;
mod memory;
mod pass;
mod resident;

use kvlodge_backend::{Backend, BackendError, BlockId, Chooser, LogitSink, Run, Shape};
use kvlodge_cuda::{Comparison, Gpu, Heads, Kernel, Ops, Pool, Verdict};

pub(crate) use self::adapter::{AdapterRoom, GpuAdapter};
pub(crate) use self::memory::weight_bytes;
use self::pass::{Pass, Workspace};
use self::resident::Resident;
use crate::architecture::Architecture;
use crate::error::Result;
use crate::options::GpuOptions;
use crate::step::{self, Row};
use crate::weights::Weights;

/// The tokens of a step that keep a GPU busy. Working memory is set aside for this many.
pub const GPU_STEP_TOKENS: usize = 4096;

pub(crate) struct OnGpu {
    architecture: Architecture,
    shape: Shape,
    ops: Ops,
    weights: Resident,
    pool: Pool,
    workspace: Workspace,
    /// How each fused kernel compared with its portable form.
    pub verdicts: Vec<(Kernel, Verdict)>,
}

fn heads(architecture: &Architecture) -> Heads {
    Heads { queries: architecture.heads, kv: architecture.kv_heads, size: architecture.head_size }
}

impl OnGpu {
    pub fn load(weights: Weights, gpu: &Gpu, options: &GpuOptions) -> Result<Self> {
        let architecture @ &Architecture { hidden, intermediate, vocabulary, .. } = weights.architecture;
        weights.check()?;
        let (heads, block_size) = (heads(architecture), options.block_size);
        let blocks = memory::pool_blocks(architecture, options, gpu.free_bytes()?)?;

        let comparison = Comparison { heads, hidden, intermediate, block_size };
        let wanted = Kernel::ALL.iter().filter(|_| options.fuses);
        let verdicts = wanted.map(|&kernel| Ok((kernel, comparison.run(gpu, kernel)?))).collect::<Result<Vec<_>>>()?;
        let proven = verdicts.iter().filter(|(_, verdict)| matches!(verdict, Verdict::Agrees(_)));
        let ops = Ops::new(gpu, heads, intermediate, &proven.map(|(kernel, _)| *kernel).collect::<Vec<_>>())?;
        Ok(Self {
            architecture: architecture.clone(),
            shape: Shape { vocabulary, blocks, block_size },
            weights: Resident::load(weights, gpu.device())?,
            workspace: Workspace::new(&ops, architecture)?,
            pool: Pool::new(gpu.device(), heads, architecture.layers(), blocks, block_size)?,
            ops,
            verdicts,
        })
    }

    /// Starts a step's work, and passes on its rows of logits, a batch at a time, while they are still to come.
    fn start(&self, runs: &[Run], take: &mut pass::TakeLogits) -> Result<(), BackendError> {
        step::check_runs(runs, self.shape, self.architecture.hidden, |adapter: &GpuAdapter| {
            adapter.is_on(self.ops.gpu())
        })?;
        let Self { architecture, ops, weights, pool, workspace, .. } = self;
        let outcome = step::passes(runs, GPU_STEP_TOKENS, &mut Vec::new(), |rows| {
            // Rows with one adapter come together, so that its products are made once.
            rows.sort_by_key(|row: &Row| runs[row.run].adapter.as_ref().map(std::sync::Arc::as_ptr));
            Pass { architecture, ops, weights, workspace, runs, rows }.run(pool, take)
        });
        outcome.map_err(failed)
    }

    /// A kernel's failure shows only when the GPU is waited for, and no block may count as computed before then.
    fn wait(&self) -> Result<(), BackendError> {
        self.ops.gpu().device().synchronize().map_err(failed)
    }
}

fn failed(error: candle_core::Error) -> BackendError {
    BackendError(format!("on the GPU: {error}"))
}

impl Backend for OnGpu {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn probe(&mut self) -> Result<(), BackendError> {
        self.weights.frequencies.to_vec1::<f32>().map(drop).map_err(failed)
    }

    fn copy(&mut self, from: BlockId, to: BlockId, slots: usize) -> Result<(), BackendError> {
        self.copy_all(&[(from, to, slots)])
    }

    fn copy_all(&mut self, copies: &[(BlockId, BlockId, usize)]) -> Result<(), BackendError> {
        self.ops.copy(&self.pool, copies).map_err(failed)
    }

    fn export(&self, block: BlockId) -> Result<Vec<u8>, BackendError> {
        Ok(self.export_all(&[block])?.concat())
    }

    fn export_all(&self, blocks: &[BlockId]) -> Result<Vec<Vec<u8>>, BackendError> {
        self.pool.export(blocks).map_err(failed)
    }

    fn import(&mut self, block: BlockId, bytes: &[u8]) -> Result<(), BackendError> {
        step::check_import(bytes, self.shape, &self.architecture)?;
        self.pool.import(block, bytes).map_err(failed)
    }

    fn forward(&mut self, runs: &[Run], sink: &mut LogitSink) -> Result<(), BackendError> {
        self.start(runs, &mut |rows, logits| {
            let logits = logits.force_contiguous()?.to_vec2()?;
            rows.iter().zip(logits).for_each(|(row, logits)| sink(row.run, row.position, &logits));
            Ok(())
        })?;
        self.wait()
    }

    fn choose(&mut self, runs: &[Run], chooser: &mut dyn Chooser) -> Result<(), BackendError> {
        let (mut asked, mut coming) = (Vec::new(), Vec::new());
        self.start(runs, &mut |rows, logits| {
            let picks: Vec<_> = rows.iter().map(|row| chooser.pick(row.run, row.position)).collect();
            asked.extend(rows.iter().zip(&picks).filter(|(_, pick)| pick.is_some()).map(|(row, _)| *row));
            coming.push(self.ops.pick(logits, &picks, &self.workspace.scratch)?);
            Ok(())
        })?;
        let picked = coming.into_iter().map(|picks| picks.wait()).collect::<Result<Vec<_>, _>>().map_err(failed)?;
        self.wait()?;
        for (row, picked) in asked.into_iter().zip(picked.into_iter().flatten()) {
            chooser.take(row.run, row.position, picked);
        }
        Ok(())
    }
}
