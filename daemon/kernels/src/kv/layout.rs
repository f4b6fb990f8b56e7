//! Where a layer's keys and values are in the pool.

use std::ops::Range;

use super::{Heads, PAGE, PageLayout};

/// The blocks of a pool in which each is one piece of memory.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    pub count: usize,
    pub slots: usize,
    /// A multiple of 4.
    pub bytes: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Order {
    /// Each head of each layer has the pages of all slots, one after another.
    ByHead { pages: usize },
    /// In a block, each head has its slots one after another: in pages, or compactly if they do not fill whole ones.
    ByBlock(Blocks),
}

#[derive(Clone, Copy)]
pub(crate) struct LayerLayout {
    pub heads: Heads,
    pub page: PageLayout,
    pub(super) order: Order,
    /// Its first byte in the pool, or in a block.
    pub(super) offset: usize,
}

impl LayerLayout {
    /// Whether a slot's bytes lie together, in the order of [`PageLayout::visit_slot`], and not in a page.
    #[inline(always)]
    pub fn is_compact(self) -> bool {
        matches!(self.order, Order::ByBlock(blocks) if !blocks.slots.is_multiple_of(PAGE))
    }

    /// Of the page that holds `slot`, or of the slot itself if it is compact.
    #[inline(always)]
    pub fn first_byte(self, head: usize, slot: usize) -> usize {
        match self.order {
            Order::ByHead { pages } => {
                assert!(slot / PAGE < pages);
                self.offset + (head * pages + slot / PAGE) * self.page.bytes()
            }
            Order::ByBlock(blocks) => {
                let (block, within) = (slot / blocks.slots, slot % blocks.slots);
                assert!(block < blocks.count);
                let first_slot = if self.is_compact() { within } else { within / PAGE * PAGE };
                let slot_bytes = self.page.dtype.slot_bytes(self.heads.size);
                block * blocks.bytes + self.offset + (head * blocks.slots + first_slot) * slot_bytes
            }
        }
    }

    /// Visits the bytes of one head's `slot` piece by piece, each with the place of the same piece of the slot `to` in
    /// a page.
    #[inline(always)]
    pub fn visit_slot(self, head: usize, slot: usize, to: usize, mut visit: impl FnMut(Range<usize>, usize)) {
        let (first, is_compact) = (self.first_byte(head, slot), self.is_compact());
        let mut visited = 0;
        self.page.visit_slot(
            slot,
            to,
            #[inline(always)]
            |piece, place| {
                let start = first + if is_compact { visited } else { piece.start };
                visited += piece.len();
                visit(start..start + piece.len(), place);
            },
        );
    }
}
