//! The rows that go through the layers together, as the kernels need them described.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};
use kvlodge_backend::BlockId;

use crate::driver::int;
use crate::ops::AttentionKernel;
use crate::plan::Planner;
use crate::{Kernel, Ops, Pool, Scratch};

/// Consecutive rows of one sequence.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    /// The position of the first.
    pub start: usize,
    pub len: usize,
    pub table: &'a [BlockId],
}

impl Stretch<'_> {
    pub(crate) fn positions(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

/// A [`crate::plan::Plan`] on the GPU.
pub(crate) struct Tiling {
    pub window: usize,
    /// For each of the attention kernels.
    pub tile_counts: Vec<usize>,
    pub merge_count: usize,
    pub tiles: Tensor,
    pub members: Tensor,
    pub merges: Tensor,
}

/// Every block that it names is inside its pool, and every partial result inside its scratch.
pub struct Batch<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) scratch: &'a Scratch,
    pub(crate) stretches: &'a [Stretch<'a>],
    /// Each row's position, and its line in the first layer.
    pub(crate) rows: Vec<[u32; 2]>,
    pub(crate) places: Tensor,
    pub(crate) tables: Tensor,
    pub(crate) tilings: Vec<Tiling>,
}

impl<'a> Batch<'a> {
    /// `windows` has each layer's: how many positions a row attends to, its own included.
    pub fn new(
        ops: &Ops,
        pool: &'a Pool,
        scratch: &'a Scratch,
        stretches: &'a [Stretch],
        windows: &[usize],
    ) -> Result<Self> {
        let mut rows = Vec::new();
        let mut tables = Vec::new();
        let mut table_starts = Vec::new();
        for stretch in stretches {
            let end = int(stretch.start.saturating_add(stretch.len))? as usize;
            let table = stretch.table.get(..end.div_ceil(pool.block_size));
            let Some(table) = table.filter(|table| table.iter().all(|&block| (block as usize) < pool.blocks)) else {
                bail!("a run has too few blocks, or one outside the pool")
            };
            table_starts.push(tables.len());
            tables.extend(table);
            rows.extend(stretch.positions().map(|position| [position as u32, pool.line(table, position) as u32]));
        }
        if windows.contains(&0) {
            bail!("a window has no positions");
        }

        let device = ops.gpu.device();
        let mut tilings = Vec::<Tiling>::new();
        let widths: Vec<_> =
            AttentionKernel::all(ops, pool.heads).map(|kernel| kernel.width(&ops.gpu, pool.heads)).collect();
        for &window in windows.iter().filter(|_| ops.fuses(Kernel::Attention, pool.heads)) {
            if tilings.iter().any(|tiling| tiling.window == window) {
                continue;
            }
            let planner = Planner {
                stretches,
                tables: &table_starts,
                block_size: pool.block_size,
                widths: &widths,
                window,
                most_partials: scratch.most_partials(pool.heads),
            };
            let plan = planner.plan();
            let [tiles, members, merges] =
                upload(device, [words(&plan.tiles), words(&plan.members), words(&plan.merges)])?;
            let merge_count = plan.merges.len();
            tilings.push(Tiling { window, tile_counts: plan.tile_counts, merge_count, tiles, members, merges });
        }
        let [places, tables] = upload(device, [words(&rows), &tables])?;
        Ok(Self { pool, scratch, stretches, rows, places, tables, tilings })
    }
}

pub(crate) fn words<T: bytemuck::Pod>(records: &[T]) -> &[u32] {
    bytemuck::cast_slice(records)
}

/// Sends several lists in one copy. They must not all be empty.
pub(crate) fn upload<const N: usize>(device: &Device, lists: [&[u32]; N]) -> Result<[Tensor; N]> {
    let all = Tensor::new(lists.concat(), device)?;
    let mut start = 0;
    let mut parts = lists.map(|_| all.clone());
    for (part, list) in parts.iter_mut().zip(lists) {
        *part = all.narrow(0, start, list.len())?;
        start += list.len();
    }
    Ok(parts)
}
