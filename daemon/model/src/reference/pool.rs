//! The pool as plain bytes, block after block. A layer's slot has its key heads and then its value heads.

use std::cell::RefCell;
use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use kvlodge_backend::{BlockId, Run};
use kvlodge_kernels::KvDtype;

use super::{DEVICE, int8};
use crate::decoder::Attention;
use crate::layout::{Layout, Place};

pub(super) struct Pool {
    pub layout: Layout,
    bytes: RefCell<Vec<u8>>,
}

impl Pool {
    pub fn new(layout: Layout, blocks: usize) -> Self {
        Self { bytes: RefCell::new(vec![0; blocks * layout.block_bytes()]), layout }
    }

    fn block(&self, block: BlockId) -> Range<usize> {
        let first = block as usize * self.layout.block_bytes();
        first..first + self.layout.block_bytes()
    }

    pub fn copy(&mut self, from: BlockId, to: BlockId) {
        self.bytes.borrow_mut().copy_within(self.block(from), self.block(to).start);
    }

    pub fn export(&self, block: BlockId) -> Vec<u8> {
        self.bytes.borrow()[self.block(block)].to_vec()
    }

    pub fn import(&mut self, block: BlockId, bytes: &[u8]) {
        self.bytes.borrow_mut()[self.block(block)].copy_from_slice(bytes);
    }

    fn place(&self, attention: &Attention) -> Place {
        self.layout.places[self.layout.layer(attention)]
    }

    fn slot(&self, place: Place, run: &Run, position: usize) -> Range<usize> {
        let (block_size, len) = (self.layout.block_size, self.layout.slot_bytes(place.heads));
        let block = self.layout.table(run, place.window_block).block(position, block_size);
        let first = self.block(block).start + place.offset + position % block_size * len;
        first..first + len
    }

    pub fn write_slot(&self, attention: &Attention, run: &Run, position: usize, heads: &Tensor) -> Result<()> {
        let slot = self.slot(self.place(attention), run, position);
        heads.write_bytes(&mut &mut self.bytes.borrow_mut()[slot])
    }

    /// For each position, each head as it was written.
    pub fn read_slots(&self, attention: &Attention, run: &Run, positions: Range<usize>) -> Result<Tensor> {
        let (place, bytes) = (self.place(attention), self.bytes.borrow());
        let slots: Vec<&[u8]> = positions.map(|position| &bytes[self.slot(place, run, position)]).collect();
        let (element, width) = match self.layout.dtype {
            KvDtype::Bf16 => (DType::BF16, place.heads.size),
            KvDtype::Int8 => (DType::U8, place.heads.size + int8::SCALE_BYTES),
        };
        Tensor::from_raw_buffer(&slots.concat(), element, &[slots.len(), 2 * place.heads.kv, width], DEVICE)
    }
}

/// A state is one array of floats, laid end to end over its blocks.
impl Pool {
    fn float(&self, blocks: &[BlockId], index: usize) -> Range<usize> {
        let (byte, block_bytes) = (index * size_of::<f32>(), self.layout.block_bytes());
        let first = self.block(blocks[byte / block_bytes]).start + byte % block_bytes;
        first..first + size_of::<f32>()
    }

    pub fn read_state(&self, blocks: &[BlockId], floats: Range<usize>) -> Vec<f32> {
        let bytes = self.bytes.borrow();
        floats.map(|index| bytemuck::pod_read_unaligned(&bytes[self.float(blocks, index)])).collect()
    }

    pub fn write_state(&self, blocks: &[BlockId], first: usize, values: &[f32]) {
        let mut bytes = self.bytes.borrow_mut();
        for (index, value) in (first..).zip(values) {
            bytes[self.float(blocks, index)].copy_from_slice(&value.to_ne_bytes());
        }
    }
}
