//! The paged keys and values.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, bail};
use half::bf16;
use kvlodge_backend::BlockId;
use kvlodge_kernels::Heads;

use crate::driver::int;

/// Of one position in one layer: the key heads, and then the value heads.
pub(crate) fn line_width(heads: Heads) -> usize {
    2 * heads.kv * heads.size
}

/// A block is one piece of memory, with a line for each layer and slot.
pub struct Pool {
    pub(crate) lines: Tensor,
    pub(crate) heads: Heads,
    pub(crate) blocks: usize,
    pub(crate) layers: usize,
    pub(crate) block_size: usize,
}

impl Pool {
    pub fn new(device: &Device, heads: Heads, layers: usize, blocks: usize, block_size: usize) -> Result<Self> {
        if heads.queries == 0 || !heads.queries.is_multiple_of(heads.kv) {
            bail!("cannot attend with {heads:?}");
        }
        let lines = blocks.saturating_mul(layers).saturating_mul(block_size);
        int(lines)?;
        let lines = Tensor::zeros((lines, line_width(heads)), DType::BF16, device)?;
        Ok(Self { lines, heads, blocks, layers, block_size })
    }

    pub fn block_bytes(&self) -> usize {
        self.block_lines() * line_width(self.heads) * size_of::<bf16>()
    }

    pub(crate) fn block_lines(&self) -> usize {
        self.layers * self.block_size
    }

    /// The line of a position in the first layer.
    pub(crate) fn line(&self, table: &[BlockId], position: usize) -> usize {
        table[position / self.block_size] as usize * self.block_lines() + position % self.block_size
    }

    /// How much further on a layer's lines are.
    pub(crate) fn layer_line(&self, layer: usize) -> Result<usize> {
        if layer >= self.layers {
            bail!("layer {layer} is outside the pool");
        }
        Ok(layer * self.block_size)
    }

    pub(crate) fn block(&self, block: BlockId) -> Result<Tensor> {
        if block as usize >= self.blocks {
            bail!("block {block} is outside the pool");
        }
        self.lines.narrow(0, block as usize * self.block_lines(), self.block_lines())
    }

    /// The lines of some positions in one layer.
    pub(crate) fn gather(&self, table: &[BlockId], layer: usize, positions: Range<usize>) -> Result<Tensor> {
        // On a GPU, candle's indices into a tensor have 32 bits, which a large pool exceeds.
        let reach = (1 << 31) / line_width(self.heads);
        let first = self.layer_line(layer)?;
        let lines: Vec<usize> = positions.map(|position| self.line(table, position) + first).collect();
        let part = |lines: &[usize]| {
            let start = lines[0] / reach * reach;
            let indices = Tensor::from_iter(lines.iter().map(|line| (line - start) as u32), self.lines.device())?;
            self.lines.narrow(0, start, reach.min(self.lines.dim(0)? - start))?.index_select(&indices, 0)
        };
        Tensor::cat(&lines.chunk_by(|a, b| a / reach == b / reach).map(part).collect::<Result<Vec<_>>>()?, 0)
    }

    /// Waits for the GPU once, for all the blocks.
    pub fn export(&self, blocks: &[BlockId]) -> Result<Vec<Vec<u8>>> {
        if blocks.is_empty() {
            return Ok(Vec::new());
        }
        let blocks = blocks.iter().map(|&block| self.block(block)).collect::<Result<Vec<_>>>()?;
        // Reading a view would bring the whole pool to the host.
        let values = Tensor::cat(&blocks, 0)?.force_contiguous()?.flatten_all()?.to_vec1::<bf16>()?;
        Ok(values.chunks(values.len() / blocks.len()).map(|block| bytemuck::cast_slice(block).to_vec()).collect())
    }

    pub fn import(&self, block: BlockId, bytes: &[u8]) -> Result<()> {
        let block = self.block(block)?;
        block.slice_set(&Tensor::from_raw_buffer(bytes, DType::BF16, block.dims(), block.device())?, 0, 0)
    }
}
