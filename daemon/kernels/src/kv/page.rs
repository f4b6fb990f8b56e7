//! A page holds 16 slots of one head in one layer, laid out as attention multiplies them.
//!
//! Its keys come first: for each pair of dimensions, a pair of numbers for each slot. Its values follow: for each pair
//! of slots, a pair of numbers for each dimension. In int8, last comes a word for each slot, with the scales of its key
//! and its value as a bf16 pair.

use std::fmt;
use std::ops::Range;

pub(crate) const PAGE: usize = 16;
const HALF: usize = size_of::<u16>();
const WORD: usize = size_of::<u32>();

/// How keys and values are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvDtype {
    Bf16,
    /// Bytes, with a scale for each key and each value.
    Int8,
}

impl KvDtype {
    pub const ALL: [Self; 2] = [Self::Bf16, Self::Int8];

    /// Of one head's key and value.
    #[inline(always)]
    pub fn slot_bytes(self, head_size: usize) -> usize {
        let scales = if self == Self::Int8 { WORD } else { 0 };
        2 * head_size * self.number_bytes() + scales
    }

    #[inline(always)]
    pub(crate) fn number_bytes(self) -> usize {
        match self {
            Self::Bf16 => HALF,
            Self::Int8 => 1,
        }
    }
}

impl fmt::Display for KvDtype {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct PageLayout {
    pub dtype: KvDtype,
    pub head_size: usize,
}

impl PageLayout {
    #[inline(always)]
    pub fn bytes(self) -> usize {
        PAGE * self.dtype.slot_bytes(self.head_size)
    }

    #[inline(always)]
    pub fn words(self) -> usize {
        self.bytes() / WORD
    }

    /// The words of its keys, and as many of its values.
    #[inline(always)]
    pub fn key_words(self) -> usize {
        PAGE * self.head_size * self.dtype.number_bytes() / WORD
    }

    /// The first byte of one number of a key.
    #[inline(always)]
    pub fn key(self, slot: usize, dimension: usize) -> usize {
        ((dimension / 2 * PAGE + slot % PAGE) * 2 + dimension % 2) * self.dtype.number_bytes()
    }

    #[inline(always)]
    pub fn value(self, slot: usize, dimension: usize) -> usize {
        (PAGE * self.head_size + (slot % PAGE / 2 * self.head_size + dimension) * 2 + slot % 2)
            * self.dtype.number_bytes()
    }

    #[inline(always)]
    pub fn int8_scales(self, slot: usize) -> Range<usize> {
        let start = 2 * PAGE * self.head_size + slot % PAGE * WORD;
        start..start + WORD
    }

    /// Visits the bytes of the slot `from` piece by piece, each with the place of the same piece of the slot `to`.
    #[inline(always)]
    pub fn visit_slot(self, from: usize, to: usize, mut visit: impl FnMut(Range<usize>, usize)) {
        // Each arm is compiled for its own size of pieces.
        match self.dtype {
            KvDtype::Bf16 => self.visit_numbers(HALF, from, to, &mut visit),
            KvDtype::Int8 => {
                self.visit_numbers(1, from, to, &mut visit);
                visit(self.int8_scales(from), self.int8_scales(to).start);
            }
        }
    }

    #[inline(always)]
    fn visit_numbers(self, bytes: usize, from: usize, to: usize, visit: &mut impl FnMut(Range<usize>, usize)) {
        let piece = |start: usize, len: usize| start..start + len;
        for dimension in (0..self.head_size).step_by(2) {
            visit(piece(self.key(from, dimension), 2 * bytes), self.key(to, dimension));
        }
        for dimension in 0..self.head_size {
            visit(piece(self.value(from, dimension), bytes), self.value(to, dimension));
        }
    }
}
