//! Attention over the pool.

use std::ops::Range;

use candle_core::{Context, D, DType, Result, Tensor};

use super::{Kernel, Ops, expect, store};
use crate::driver::{Launch, int};
use crate::plan::{TILE_QUERIES, Tile, Width};
use crate::{Batch, Heads, Pool, Stretch};

const MERGE_THREADS: u32 = 128;
/// The portable form holds the scores of this many rows and keys at a time.
const PORTABLE_ROWS: usize = 128;
const PORTABLE_KEYS: usize = 2048;
/// The score of a hidden key. Unlike infinity, it can be taken from itself.
const HIDDEN: f32 = -1e30;

/// What the host must know of `attend` or `attend_wide`.
pub(crate) struct AttentionKernel {
    /// For heads of 64, and of 128.
    names: [&'static str; 2],
    /// Each warp has 16.
    queries: usize,
    stages: usize,
    stage_keys: usize,
    /// As many blocks as a multiprocessor has registers for, with heads of 64 and of 128.
    resident: [usize; 2],
}

const KERNELS: [AttentionKernel; 2] = [
    AttentionKernel {
        names: ["attend_64", "attend_128"],
        queries: TILE_QUERIES,
        stages: 2,
        stage_keys: 64,
        resident: [3, 2],
    },
    AttentionKernel {
        names: ["attend_wide_64", "attend_wide_128"],
        queries: 128,
        stages: 3,
        stage_keys: 128,
        resident: [1, 1],
    },
];

impl AttentionKernel {
    pub fn width(&self, ops: &Ops) -> Width {
        let blocks = ops.gpu.facts().multiprocessors * self.resident[usize::from(ops.heads.size == 128)];
        Width {
            rows: self.queries / ops.heads.group(),
            stage_keys: self.stage_keys,
            resident_tiles: blocks / ops.heads.kv,
        }
    }

    fn launch(&self, heads: Heads, tiles: usize) -> Launch {
        Launch {
            kernel: self.names[usize::from(heads.size == 128)],
            blocks: tiles * heads.kv,
            threads: 2 * self.queries as u32,
            shared_bytes: self.stages * 2 * self.stage_keys * heads.size * DType::BF16.size_in_bytes(),
        }
    }
}

impl Ops {
    /// Those that this GPU has, from the narrowest to the widest.
    pub(crate) fn attention_kernels(&self) -> impl Iterator<Item = &'static AttentionKernel> {
        KERNELS.iter().take(if self.gpu.facts().has_wide_products { 2 } else { 1 })
    }

    /// Both `queries` and `out` are in bf16. `window` is one of the batch's.
    pub fn attend(&self, batch: &Batch, layer: usize, window: usize, queries: &Tensor, out: &Tensor) -> Result<()> {
        let pool = batch.pool;
        let Heads { queries: heads, kv, size } = batch.pool.heads;
        expect(queries, DType::BF16, &[batch.rows.len(), heads * size])?;
        expect(out, DType::BF16, queries.dims())?;
        if !self.is_fused(Kernel::Attention) {
            let mut row = 0;
            for stretch in batch.stretches {
                for start in stretch.positions().step_by(PORTABLE_ROWS) {
                    let rows = Stretch { start, len: PORTABLE_ROWS.min(stretch.positions().end - start), ..*stretch };
                    let attended = portable(pool, layer, window, rows, &queries.narrow(0, row, rows.len)?)?;
                    store(&out.narrow(0, row, rows.len)?, &attended)?;
                    row += rows.len;
                }
            }
            return Ok(());
        }

        let tiling =
            batch.tilings.iter().find(|tiling| tiling.window == window).context("the window is not planned")?;
        let partials = &batch.scratch.partials;
        let log_sums = &batch.scratch.log_sums;
        let ints = [pool.layer_line(layer)?, pool.block_lines(), pool.block_size, heads, kv, window.min(1 << 30)];
        let mut first = 0;
        for (kernel, &count) in self.attention_kernels().zip(&tiling.tile_counts).filter(|(_, count)| **count > 0) {
            let words = count * size_of::<Tile>() / size_of::<u32>();
            let tiles = &tiling.tiles.narrow(0, first, words)?;
            first += words;
            let spans =
                [queries, &pool.lines, out, &batch.places, &batch.tables, tiles, &tiling.members, partials, log_sums];
            // SAFETY: the sizes and types are checked above. A batch has a tiling only if the kernels suit its heads,
            // and its tiles name only its own rows, blocks of its pool and partials of its scratch.
            unsafe { self.gpu.launch(kernel.launch(pool.heads, count), &spans, &ints, &[]) }?;
        }
        let blocks = (int(tiling.merge_count * heads * size)? as usize / 2).div_ceil(MERGE_THREADS as usize);
        let merge = Launch { kernel: "merge_partials", blocks, threads: MERGE_THREADS, shared_bytes: 0 };
        // SAFETY: as above.
        unsafe { self.gpu.launch(merge, &[&tiling.merges, partials, log_sums, out], &[heads, size], &[]) }
    }
}

/// Takes the keys a piece at a time, so that a long context needs no more memory than a short one.
fn portable(pool: &Pool, layer: usize, window: usize, rows: Stretch, queries: &Tensor) -> Result<Tensor> {
    let Heads { queries: heads, kv, size } = pool.heads;
    let end = rows.positions().end;
    let queries = queries.to_dtype(DType::F32)?.reshape((rows.len, heads, size))?.transpose(0, 1)?.contiguous()?;
    let queries = (queries.reshape((kv, (), size))? / (size as f64).sqrt())?;
    let mut greatest = Tensor::full(HIDDEN, (heads, rows.len, 1), queries.device())?;
    let mut total = greatest.zeros_like()?;
    let mut sum = Tensor::zeros((heads, rows.len, size), DType::F32, queries.device())?;
    for first in ((rows.start + 1).saturating_sub(window)..end).step_by(PORTABLE_KEYS) {
        let keys = first..end.min(first + PORTABLE_KEYS);
        let lines = pool.gather(rows.table, layer, keys.clone())?.to_dtype(DType::F32)?.reshape(((), 2 * kv, size))?;
        let part = |start| lines.narrow(1, start, kv)?.transpose(0, 1)?.contiguous();
        let scores = queries.matmul(&part(0)?.t()?)?.reshape((heads, rows.len, ()))?;
        let scores = scores.broadcast_add(&mask(rows, keys, window, &scores)?)?;
        let top = greatest.maximum(&scores.max_keepdim(D::Minus1)?)?;
        let kept = (greatest - &top)?.exp()?;
        let weights = scores.broadcast_sub(&top)?.exp()?;
        let added = weights.reshape((kv, (), weights.dim(2)?))?.matmul(&part(kv)?)?.reshape(sum.shape())?;
        total = ((total * &kept)? + weights.sum_keepdim(D::Minus1)?)?;
        sum = (sum.broadcast_mul(&kept)? + added)?;
        greatest = top;
    }
    sum.broadcast_div(&total)?.transpose(0, 1)
}

fn mask(rows: Stretch, keys: Range<usize>, window: usize, like: &Tensor) -> Result<Tensor> {
    let row = |position: usize| {
        keys.clone().map(move |key| if key <= position && position - key < window { 0.0 } else { HIDDEN })
    };
    Tensor::from_iter(rows.positions().flat_map(row), like.device())?.reshape((rows.len, ()))
}
