//! The pool of keys and values.

mod int8;
mod page;
mod store;

use std::ops::Range;

pub use self::int8::hadamard_order;
pub use self::page::KvDtype;
pub(crate) use self::page::{PAGE, PageLayout};
pub use self::store::{Projected, Rotation};
use crate::cpu::{Cpu, Error};
use crate::memory::{Buffer, Parts};
use crate::packing::GROUP;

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

/// Holds only finite numbers, so that the leftovers in a page vanish when attention gives them no weight.
pub struct KvPool {
    pub(crate) layout: PoolLayout,
    pub(crate) words: Buffer<u32>,
}

#[derive(Clone, Copy)]
pub(crate) struct PoolLayout {
    pub heads: Heads,
    pub page: PageLayout,
    layers: usize,
    pages: usize,
}

impl PoolLayout {
    /// The first word of the page that holds `slot`.
    #[inline(always)]
    pub fn first_word(self, layer: usize, head: usize, slot: usize) -> usize {
        assert!(slot / PAGE < self.pages);
        ((layer * self.heads.kv + head) * self.pages + slot / PAGE) * self.page.words()
    }

    #[inline(always)]
    fn first_byte(self, layer: usize, head: usize, slot: usize) -> usize {
        self.first_word(layer, head, slot) * size_of::<u32>()
    }

    /// Each layer's each head.
    fn all_heads(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.layers).flat_map(move |layer| (0..self.heads.kv).map(move |head| (layer, head)))
    }

    /// Visits the bytes that hold a block, in an order that depends on its size alone.
    fn visit(self, block: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        for (layer, head) in self.all_heads() {
            let page_of = |slot: usize| self.first_byte(layer, head, slot);
            if block.len().is_multiple_of(PAGE) {
                block.clone().step_by(PAGE).map(page_of).for_each(|page| visit(page..page + self.page.bytes()));
                continue;
            }
            for slot in block.clone() {
                let page = page_of(slot);
                self.page.visit_slot(slot, slot, |piece, _| visit(moved(piece, page)));
            }
        }
    }
}

impl KvPool {
    /// Touches all its memory, so that a pool that does not fit fails now and no step waits for a page.
    pub fn new(cpu: &mut Cpu, heads: Heads, dtype: KvDtype, layers: usize, slots: usize) -> Result<Self, Error> {
        const TASK_WORDS: usize = 1 << 19;
        const SMALL_PAGE_WORDS: usize = 1024;
        let page = PageLayout { dtype, head_size: heads.size };
        let layout = PoolLayout { heads, page, layers, pages: slots.div_ceil(PAGE) };
        // Attention reads whole groups of a value's dimensions, also of the last one.
        let len = layout.pages.saturating_mul(layers * heads.kv * page.words()).saturating_add(GROUP);
        let mut words = Buffer::new(len)?;
        let parts = Parts::new(&mut words);
        cpu.threads.run(len.div_ceil(TASK_WORDS), &|task, _| {
            // SAFETY: the tasks' ranges do not overlap.
            let part = unsafe { parts.part(task * TASK_WORDS..len.min((task + 1) * TASK_WORDS)) };
            part.iter_mut().step_by(SMALL_PAGE_WORDS).for_each(|word| *word = 0);
        });
        Ok(Self { layout, words })
    }

    pub fn dtype(&self) -> KvDtype {
        self.layout.page.dtype
    }

    /// Appends the slots of one block to `bytes`.
    pub fn export(&self, block: Range<usize>, bytes: &mut Vec<u8>) {
        let pool: &[u8] = bytemuck::cast_slice(&self.words);
        self.layout.visit(block, |range| bytes.extend_from_slice(&pool[range]));
    }

    /// Fills the slots of one block with what [`Self::export`] gave for another.
    pub fn import(&mut self, block: Range<usize>, mut bytes: &[u8]) {
        let layout = self.layout;
        let pool: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words);
        layout.visit(block.clone(), |range| {
            let target = &mut pool[range];
            target.copy_from_slice(bytes.split_off(..target.len()).expect("the bytes fill the block"));
            if layout.page.dtype == KvDtype::Bf16 {
                make_finite(target);
            }
        });
        if layout.page.dtype == KvDtype::Int8 {
            for (layer, head) in layout.all_heads() {
                for slot in block.clone() {
                    make_finite(&mut pool[moved(layout.page.int8_scales(slot), layout.first_byte(layer, head, slot))]);
                }
            }
        }
    }

    /// Copies `slots` slots, in every layer.
    pub fn copy(&mut self, from: usize, to: usize, slots: usize) {
        let layout = self.layout;
        let pool: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words);
        for (layer, head) in layout.all_heads() {
            for (from, to) in (from..).zip(to..).take(slots) {
                let (source, target) = (layout.first_byte(layer, head, from), layout.first_byte(layer, head, to));
                layout.page.visit_slot(
                    from,
                    to,
                    #[inline(always)]
                    |piece, place| pool.copy_within(moved(piece, source), target + place),
                );
            }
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
