//! The pool of keys and values.

mod int8;
mod layout;
mod page;
mod state;
mod store;

use std::ops::Range;

pub use self::int8::hadamard_order;
pub use self::layout::Blocks;
pub(crate) use self::layout::LayerLayout;
use self::layout::Order;
pub use self::page::KvDtype;
pub(crate) use self::page::{PAGE, PageLayout};
pub use self::state::StateMemory;
pub use self::store::{Projected, Rotation};
use crate::cpu::{Cpu, Error};
use crate::memory::{Buffer, Parts};
use crate::packing::GROUP;

const WORD: usize = size_of::<u32>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub queries: usize,
    /// Of keys, and as many of values. It divides `queries`.
    pub kv: usize,
    /// Even.
    pub size: usize,
}

impl Heads {
    /// The length of a row of queries, then keys, then values.
    pub fn width(self) -> usize {
        (self.queries + 2 * self.kv) * self.size
    }
}

/// The leftovers in a page must be finite, so that they vanish when attention gives them no weight.
///
/// A pool that is laid out by head holds only finite numbers. In one that is laid out by block, a block is plain bytes
/// that may have had any use, so it is cleared before its first slot is written.
pub struct KvPool {
    dtype: KvDtype,
    order: Order,
    pub(crate) layers: Vec<LayerLayout>,
    pub(crate) words: Buffer<u32>,
}

impl KvPool {
    /// [`Self::by_head`], for layers that are all alike.
    pub fn new(cpu: &mut Cpu, heads: Heads, dtype: KvDtype, layers: usize, slots: usize) -> Result<Self, Error> {
        Self::by_head(cpu, &vec![heads; layers], dtype, slots)
    }

    /// Every slot has room for all the layers.
    pub fn by_head(cpu: &mut Cpu, layers: &[Heads], dtype: KvDtype, slots: usize) -> Result<Self, Error> {
        let pages = slots.div_ceil(PAGE);
        let mut places = Vec::new();
        let mut bytes = 0usize;
        for &heads in layers {
            places.push((heads, bytes));
            bytes = bytes.saturating_add(pages.saturating_mul(PAGE * heads.kv * dtype.slot_bytes(heads.size)));
        }
        Self::allocate(cpu, &places, dtype, Order::ByHead { pages }, bytes)
    }

    /// Takes each layer's heads, and its first byte in the blocks that hold it, which is a multiple of 4.
    pub fn by_block(cpu: &mut Cpu, layers: &[(Heads, usize)], dtype: KvDtype, blocks: Blocks) -> Result<Self, Error> {
        assert!(blocks.bytes.is_multiple_of(WORD));
        for &(heads, offset) in layers {
            let end = offset + blocks.slots * heads.kv * dtype.slot_bytes(heads.size);
            assert!(offset.is_multiple_of(WORD) && end <= blocks.bytes, "a layer does not fit its block");
        }
        Self::allocate(cpu, layers, dtype, Order::ByBlock(blocks), blocks.count.saturating_mul(blocks.bytes))
    }

    /// Touches all its memory, so that a pool that does not fit fails now and no step waits for a page.
    fn allocate(
        cpu: &mut Cpu,
        layers: &[(Heads, usize)],
        dtype: KvDtype,
        order: Order,
        bytes: usize,
    ) -> Result<Self, Error> {
        const TASK_WORDS: usize = 1 << 19;
        const SMALL_PAGE_WORDS: usize = 1024;
        // Attention reads whole groups of a value's dimensions, also of the last one.
        let len = bytes / WORD + GROUP;
        let mut words = Buffer::new(len)?;
        let parts = Parts::new(&mut words);
        cpu.threads.run(len.div_ceil(TASK_WORDS), &|task, _| {
            // SAFETY: the tasks' ranges do not overlap.
            let part = unsafe { parts.part(task * TASK_WORDS..len.min((task + 1) * TASK_WORDS)) };
            part.iter_mut().step_by(SMALL_PAGE_WORDS).for_each(|word| *word = 0);
        });
        let layout = |&(heads, offset): &(Heads, usize)| {
            let page = PageLayout { dtype, head_size: heads.size };
            LayerLayout { heads, page, order, offset }
        };
        Ok(Self { dtype, order, layers: layers.iter().map(layout).collect(), words })
    }

    pub fn dtype(&self) -> KvDtype {
        self.dtype
    }

    /// The bytes of the block that has this slot, if they are one piece.
    fn piece(&self, slot: usize) -> Option<Range<usize>> {
        let Order::ByBlock(blocks) = self.order else { return None };
        let first = slot / blocks.slots * blocks.bytes;
        Some(first..first + blocks.bytes)
    }

    /// # Panics
    ///
    /// Unless the pool is laid out by block.
    pub fn states(&mut self) -> StateMemory<'_> {
        let block = self.piece(0).expect("only a pool that is laid out by block holds states");
        StateMemory { floats: Parts::new(bytemuck::cast_slice_mut(&mut self.words)), block_floats: block.len() / WORD }
    }

    /// Readies the block that starts with this slot for keys and values, whatever it has held.
    pub fn clear(&mut self, first_slot: usize) {
        if let Some(piece) = self.piece(first_slot) {
            bytemuck::cast_slice_mut::<_, u8>(&mut self.words)[piece].fill(0);
        }
    }

    /// Appends the slots of one block to `bytes`.
    pub fn export(&self, block: Range<usize>, bytes: &mut Vec<u8>) {
        let pool: &[u8] = bytemuck::cast_slice(&self.words);
        match self.piece(block.start) {
            Some(piece) => bytes.extend_from_slice(&pool[piece]),
            None => visit(&self.layers, block, |range| bytes.extend_from_slice(&pool[range])),
        }
    }

    /// Fills the slots of one block with what [`Self::export`] gave for another.
    pub fn import(&mut self, block: Range<usize>, mut bytes: &[u8]) {
        let piece = self.piece(block.start);
        let pool: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words);
        if let Some(piece) = piece {
            return pool[piece].copy_from_slice(bytes);
        }
        visit(&self.layers, block.clone(), |range| {
            let target = &mut pool[range];
            target.copy_from_slice(bytes.split_off(..target.len()).expect("the bytes fill the block"));
            if self.dtype == KvDtype::Bf16 {
                make_finite(target);
            }
        });
        if self.dtype == KvDtype::Int8 {
            for (layout, head) in all_heads(&self.layers) {
                for slot in block.clone() {
                    make_finite(&mut pool[moved(layout.page.int8_scales(slot), layout.first_byte(head, slot))]);
                }
            }
        }
    }

    /// Copies the first `slots` slots of a block in every layer, or all of it if it is one piece.
    pub fn copy(&mut self, from: usize, to: usize, slots: usize) {
        let pieces = self.piece(from).zip(self.piece(to));
        let pool: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words);
        if let Some((source, target)) = pieces {
            return pool.copy_within(source, target.start);
        }
        for (layout, head) in all_heads(&self.layers) {
            for (from, to) in (from..).zip(to..).take(slots) {
                let target = layout.first_byte(head, to);
                layout.visit_slot(
                    head,
                    from,
                    to,
                    #[inline(always)]
                    |piece, place| pool.copy_within(piece, target + place),
                );
            }
        }
    }
}

/// Each layer's each head.
fn all_heads(layers: &[LayerLayout]) -> impl Iterator<Item = (LayerLayout, usize)> {
    layers.iter().flat_map(|&layout| (0..layout.heads.kv).map(move |head| (layout, head)))
}

/// Visits the bytes that hold a block of a pool that is laid out by head, in an order that depends on its size alone.
fn visit(layers: &[LayerLayout], block: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
    for (layout, head) in all_heads(layers) {
        if block.len().is_multiple_of(PAGE) {
            let pages = block.clone().step_by(PAGE).map(|slot| layout.first_byte(head, slot));
            pages.for_each(|page| visit(page..page + layout.page.bytes()));
            continue;
        }
        for slot in block.clone() {
            layout.visit_slot(head, slot, slot, |piece, _| visit(piece));
        }
    }
}

#[inline(always)]
fn moved(range: Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

/// Replaces each bf16 that is infinite or not a number with zero.
fn make_finite(bytes: &mut [u8]) {
    const INFINITE: u16 = 0x7f80;
    for half in bytemuck::cast_slice_mut::<_, u16>(bytes) {
        *half = if *half & INFINITE == INFINITE { 0 } else { *half };
    }
}
