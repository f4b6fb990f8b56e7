//! The blocks that hold a sequence's keys and values in one layer.

use std::ops::Range;

/// Gives a sequence's blocks.
pub type Tables<'a> = &'a (dyn Fn(usize) -> BlockTable<'a> + Sync);

#[derive(Clone, Copy)]
pub struct BlockTable<'a> {
    pub blocks: &'a [u32],
    /// How many blocks of tokens come before the first of `blocks`. They lie behind every row's window.
    pub skipped: usize,
    /// Only one in so many of `blocks` is this layer's.
    pub stride: usize,
}

impl<'a> BlockTable<'a> {
    pub fn whole(blocks: &'a [u32]) -> Self {
        Self { blocks, skipped: 0, stride: 1 }
    }

    /// Those that it has slots for.
    #[inline(always)]
    pub fn positions(self, block_size: usize) -> Range<usize> {
        self.skipped * block_size..(self.skipped + self.blocks.len().div_ceil(self.stride)) * block_size
    }

    #[inline(always)]
    pub fn block(self, position: usize, block_size: usize) -> u32 {
        self.blocks[(position / block_size - self.skipped) * self.stride]
    }

    #[inline(always)]
    pub(super) fn slot(self, position: usize, block_size: usize) -> usize {
        self.block(position, block_size) as usize * block_size + position % block_size
    }
}
