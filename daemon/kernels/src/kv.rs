//! The pool of keys and values, in bf16.
//!
//! A page holds 16 slots of one head in one layer, laid out as attention multiplies them. Its keys come first: for each
//! pair of dimensions, a word for each slot. Its values follow: for each pair of slots, a word for each dimension.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use crate::attention::Attention;
use crate::cpu::{Cpu, Error};
use crate::memory::{Buffer, Parts};
use crate::packing::{GROUP, to_bf16};
use crate::rows::{Norm, Rows};
use crate::set::{compiled_for, with_vectors};
use crate::vector::Vector;

pub(crate) const PAGE: usize = 16;

#[derive(Clone, Copy)]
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

    #[inline(always)]
    pub(crate) fn page_words(self) -> usize {
        PAGE * self.size
    }

    /// Where a key's dimension is among a page's halves of words.
    #[inline(always)]
    fn key_half(self, slot: usize, dimension: usize) -> usize {
        (dimension / 2 * PAGE + slot % PAGE) * 2 + dimension % 2
    }

    #[inline(always)]
    fn value_half(self, slot: usize, dimension: usize) -> usize {
        self.page_words() + (slot % PAGE / 2 * self.size + dimension) * 2 + slot % 2
    }

    /// Where each of a slot's numbers is.
    pub(crate) fn halves(self, slot: usize) -> impl Iterator<Item = usize> {
        let keys = (0..self.size).map(move |dimension| self.key_half(slot, dimension));
        keys.chain((0..self.size).map(move |dimension| self.value_half(slot, dimension)))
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
    layers: usize,
    pages: usize,
}

impl PoolLayout {
    /// The first word of the page that holds `slot`.
    #[inline(always)]
    pub fn page(self, layer: usize, head: usize, slot: usize) -> usize {
        assert!(slot / PAGE < self.pages);
        ((layer * self.heads.kv + head) * self.pages + slot / PAGE) * self.heads.page_words()
    }

    /// Each layer's each head.
    fn all_heads(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.layers).flat_map(move |layer| (0..self.heads.kv).map(move |head| (layer, head)))
    }

    /// Visits the halves of words that hold a block, in an order that depends on its size alone.
    fn visit(self, block: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        for (layer, head) in self.all_heads() {
            let page = |slot: usize| 2 * self.page(layer, head, slot);
            if block.len().is_multiple_of(PAGE) {
                block
                    .clone()
                    .step_by(PAGE)
                    .for_each(|slot| visit(page(slot)..page(slot) + 2 * self.heads.page_words()));
            } else {
                let halves = block.clone().flat_map(|slot| self.heads.halves(slot).map(move |half| page(slot) + half));
                halves.for_each(|half| visit(half..half + 1));
            }
        }
    }
}

impl KvPool {
    /// Touches all its memory, so that a pool that does not fit fails now and no step waits for a page.
    pub fn new(cpu: &mut Cpu, heads: Heads, layers: usize, slots: usize) -> Result<Self, Error> {
        const TASK_WORDS: usize = 1 << 19;
        const SMALL_PAGE_WORDS: usize = 1024;
        let layout = PoolLayout { heads, layers, pages: slots.div_ceil(PAGE) };
        // Attention reads whole groups of a value's dimensions, also of the last one.
        let len = layout.pages.saturating_mul(layers * heads.kv * heads.page_words()).saturating_add(GROUP);
        let mut words = Buffer::new(len)?;
        let parts = Parts::new(&mut words);
        cpu.threads.run(len.div_ceil(TASK_WORDS), &|task, _| {
            // SAFETY: the tasks' ranges do not overlap.
            let part = unsafe { parts.part(task * TASK_WORDS..len.min((task + 1) * TASK_WORDS)) };
            part.iter_mut().step_by(SMALL_PAGE_WORDS).for_each(|word| *word = 0);
        });
        Ok(Self { layout, words })
    }

    /// Appends the slots of one block to `bytes`.
    pub fn export(&self, block: Range<usize>, bytes: &mut Vec<u8>) {
        let halves: &[[u8; 2]] = bytemuck::cast_slice(&self.words);
        self.layout.visit(block, |range| bytes.extend_from_slice(halves[range].as_flattened()));
    }

    /// Fills the slots of one block with what [`Self::export`] gave for another.
    pub fn import(&mut self, block: Range<usize>, bytes: &[u8]) {
        const INFINITE: u16 = 0x7f80;
        let (halves, mut rest) = (bytemuck::cast_slice_mut::<_, u16>(&mut self.words), bytes.as_chunks::<2>().0);
        self.layout.visit(block, |range| {
            let given = rest.split_off(..range.len()).expect("the bytes fill the block");
            for (half, &given) in halves[range].iter_mut().zip(given) {
                let given = u16::from_ne_bytes(given);
                *half = if given & INFINITE == INFINITE { 0 } else { given };
            }
        });
    }

    /// Copies `slots` slots, in every layer.
    pub fn copy(&mut self, from: usize, to: usize, slots: usize) {
        let layout = self.layout;
        let halves: &mut [u16] = bytemuck::cast_slice_mut(&mut self.words);
        for (layer, head) in layout.all_heads() {
            for (from, to) in (from..).zip(to..).take(slots) {
                let (source, target) = (2 * layout.page(layer, head, from), 2 * layout.page(layer, head, to));
                for dimension in 0..layout.heads.size {
                    for half in [Heads::key_half, Heads::value_half] {
                        let value = halves[source + half(layout.heads, from, dimension)];
                        halves[target + half(layout.heads, to, dimension)] = value;
                    }
                }
            }
        }
    }
}

/// What is done to queries and keys before they meet.
pub struct Rotation<'a> {
    /// For each row, the cosines and then the sines of its position.
    pub angles: &'a Rows,
    /// For query heads and key heads.
    pub norms: Option<[Norm<'a>; 2]>,
    /// What the product of a query and a key is divided by.
    pub score_divisor: f32,
}

impl<'a> Rotation<'a> {
    /// With no norms, and scores divided by the root of the head size.
    pub fn plain(angles: &'a Rows) -> Self {
        Self { angles, norms: None, score_divisor: (angles.width as f32).sqrt() }
    }
}

impl Cpu {
    /// Makes the queries in `qkv` ready for [`Self::attend`], and puts its keys and values in the rows' slots.
    pub fn store(&mut self, step: &Attention, qkv: &mut Rows, rotation: Rotation, pool: &mut KvPool, layer: usize) {
        const TASK_ROWS: usize = 4;
        let (slots, layout, stride) = (step.slots(), pool.layout, qkv.stride);
        let (qkv, halves) = (Parts::new(&mut qkv.values), Parts::new(bytemuck::cast_slice_mut(&mut pool.words)));
        let vectors = self.packing.vectors;
        self.threads.run(slots.len().div_ceil(TASK_ROWS), &|task, _| {
            for (row, &slot) in slots.iter().enumerate().skip(task * TASK_ROWS).take(TASK_ROWS) {
                // SAFETY: only this task has this row.
                let values = unsafe { qkv.part(row * stride..(row + 1) * stride) };
                with_vectors!(vectors, |s| compiled_for!(s, {
                    rotation.apply(s, layout.heads, row, values);
                    // SAFETY: `Attention::plan` made sure that no two rows have the same slot.
                    unsafe { write_slot(&halves, layout, layer, slot, values) };
                }));
            }
        });
    }
}

impl Rotation<'_> {
    #[inline(always)]
    fn apply<S: Vector>(&self, s: S, heads: Heads, row: usize, values: &mut [f32]) {
        let (cosines, sines) = self.angles.row(row).split_at(heads.size / 2);
        // Scores come out as powers of two.
        let query_scale = LOG2_E / self.score_divisor;
        for (index, head) in values.chunks_exact_mut(heads.size).take(heads.queries + heads.kv).enumerate() {
            let is_key = index >= heads.queries;
            if let Some(norms) = self.norms {
                let norm = norms[usize::from(is_key)];
                let factor = norm.factor(s, head);
                for (value, gain) in head.iter_mut().zip(norm.gain) {
                    *value = *value * factor * gain;
                }
            }
            let scale = if is_key { 1.0 } else { query_scale };
            let (firsts, seconds) = head.split_at_mut(heads.size / 2);
            for ((first, second), (cosine, sine)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
                (*first, *second) =
                    ((*first * cosine - *second * sine) * scale, (*second * cosine + *first * sine) * scale);
            }
        }
    }
}

/// # Safety
///
/// Nothing else may use this slot.
#[inline(always)]
unsafe fn write_slot(halves: &Parts<u16>, layout: PoolLayout, layer: usize, slot: usize, qkv: &mut [f32]) {
    const LARGEST: f32 = 3e38;
    let heads = layout.heads;
    let kv = &mut qkv[heads.queries * heads.size..heads.width()];
    for value in kv.iter_mut() {
        *value = f32::from_bits(to_bf16(if value.abs() < LARGEST { *value } else { 0.0 }));
    }
    let (keys, values) = kv.split_at(heads.kv * heads.size);
    for (head, (key, value)) in keys.chunks_exact(heads.size).zip(values.chunks_exact(heads.size)).enumerate() {
        let page = 2 * layout.page(layer, head, slot);
        for (pair, key) in key.as_chunks::<2>().0.iter().enumerate() {
            let at = page + heads.key_half(slot, 2 * pair);
            // SAFETY: the caller has this slot alone.
            unsafe { halves.part(at..at + 2) }.copy_from_slice(&[key[0].to_bits() as u16, key[1].to_bits() as u16]);
        }
        for (dimension, value) in value.iter().enumerate() {
            let at = page + heads.value_half(slot, dimension);
            // SAFETY: as above.
            (unsafe { halves.part(at..at + 1) })[0] = value.to_bits() as u16;
        }
    }
}
