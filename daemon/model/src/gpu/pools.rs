//! The keys and values on a GPU, in a pool for each shape of heads.

use candle_core::{Device, Result};
use kvlodge_backend::BlockId;
use kvlodge_cuda::{Batch, Ops, Pool, Scratch, Stretch};

use crate::decoder::Decoder;

/// A block has the same slots in all.
pub(super) struct Pools {
    pools: Vec<Pool>,
    /// For each pool, those of the layers that attend to it.
    windows: Vec<Vec<usize>>,
}

impl Pools {
    pub fn new(device: &Device, decoder: &Decoder, blocks: usize, block_size: usize) -> Result<Self> {
        let pools = decoder.pools.iter().map(|pool| Pool::new(device, pool.heads, pool.layers, blocks, block_size));
        let mut windows = vec![Vec::new(); decoder.pools.len()];
        for attention in decoder.attentions() {
            windows[attention.pool.0].push(attention.window);
        }
        Ok(Self { pools: pools.collect::<Result<_>>()?, windows })
    }

    /// One for each pool.
    pub fn batches<'a>(&'a self, ops: &Ops, scratch: &'a Scratch, stretches: &'a [Stretch]) -> Result<Vec<Batch<'a>>> {
        let pools = self.pools.iter().zip(&self.windows);
        pools.map(|(pool, windows)| Batch::new(ops, pool, scratch, stretches, windows)).collect()
    }

    pub fn copy(&self, ops: &Ops, copies: &[(BlockId, BlockId, usize)]) -> Result<()> {
        self.pools.iter().try_for_each(|pool| ops.copy(pool, copies))
    }

    /// Each block's bytes, pool after pool.
    pub fn export(&self, blocks: &[BlockId]) -> Result<Vec<Vec<u8>>> {
        let mut exported = self.pools[0].export(blocks)?;
        for pool in &self.pools[1..] {
            for (bytes, more) in exported.iter_mut().zip(pool.export(blocks)?) {
                bytes.extend(more);
            }
        }
        Ok(exported)
    }

    /// There must be as many bytes as [`Self::export`] gives.
    pub fn import(&self, block: BlockId, mut bytes: &[u8]) -> Result<()> {
        for pool in &self.pools {
            let (own, rest) = bytes.split_at(pool.block_bytes());
            pool.import(block, own)?;
            bytes = rest;
        }
        Ok(())
    }
}
