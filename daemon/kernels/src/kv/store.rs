//! Rotates a step's queries and keys, and writes its keys and values into the pool.

use std::f32::consts::LOG2_E;

use super::{KvDtype, KvPool, LayerLayout, PageLayout, int8};
use crate::attention::Attention;
use crate::cpu::Cpu;
use crate::memory::Parts;
use crate::packing::to_bf16;
use crate::rows::{Norm, Rows};
use crate::set::{compiled_for, with_vectors};
use crate::vector::Vector;

/// The heads that a row has, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projected {
    QueriesKeysValues,
    /// The values are the keys, as they are before their norm and their rotation. The row has room for them.
    QueriesKeys,
    /// Nothing is stored: an earlier layer has written the keys and values.
    Queries,
}

/// What is done to queries and keys before they meet.
pub struct Rotation<'a> {
    pub projected: Projected,
    /// For each row, the cosines and then the sines of its position. As many of a head's first values turn.
    pub angles: &'a Rows,
    /// For query heads, key heads and value heads.
    pub norms: [Option<Norm<'a>>; 3],
    /// Gives what a row's queries are multiplied by.
    pub query_scale: &'a (dyn Fn(usize) -> f32 + Sync),
    /// What the product of a query and a key is divided by.
    pub score_divisor: f32,
    /// What an int8 pool takes from the rotated keys of every row, or nothing.
    pub key_offsets: &'a [f32],
}

impl<'a> Rotation<'a> {
    /// With no norms and no offsets, and scores divided by the root of the head size.
    pub fn plain(angles: &'a Rows) -> Self {
        Self {
            projected: Projected::QueriesKeysValues,
            angles,
            norms: [None; 3],
            query_scale: &|_| 1.0,
            score_divisor: (angles.width as f32).sqrt(),
            key_offsets: &[],
        }
    }
}

impl Cpu {
    /// Makes the queries in `qkv` ready for [`Self::attend`], and puts its keys and values in the rows' slots.
    pub fn store(&mut self, step: &Attention, qkv: &mut Rows, rotation: Rotation, pool: &mut KvPool, layer: usize) {
        const TASK_ROWS: usize = 4;
        let (slots, layout, stride) = (step.slots(), pool.layers[layer], qkv.stride);
        let (qkv, bytes) = (Parts::new(&mut qkv.values), Parts::new(bytemuck::cast_slice_mut(&mut pool.words)));
        let vectors = self.packing.vectors;
        self.threads.run(slots.len().div_ceil(TASK_ROWS), &|task, scratch| {
            let spare = Parts::new(bytemuck::cast_slice_mut(scratch));
            for (row, &slot) in slots.iter().enumerate().skip(task * TASK_ROWS).take(TASK_ROWS) {
                // SAFETY: only this task has this row.
                let values = unsafe { qkv.part(row * stride..(row + 1) * stride) };
                with_vectors!(vectors, |s| compiled_for!(s, {
                    rotation.apply(s, layout, row, values);
                    if rotation.projected != Projected::Queries {
                        // SAFETY: `Attention::place` made sure that no two rows have the same slot.
                        unsafe { write_slot(&bytes, &spare, layout, slot, values) };
                    }
                }));
            }
        });
    }
}

impl Rotation<'_> {
    #[inline(always)]
    fn apply<S: Vector>(&self, s: S, layout: LayerLayout, row: usize, values: &mut [f32]) {
        let (heads, is_int8) = (layout.heads, layout.page.dtype == KvDtype::Int8);
        let (cosines, sines) = self.angles.row(row).split_at(self.angles.width / 2);
        let growth = if is_int8 { int8::hadamard_order(heads.size) as f32 } else { 1.0 };
        // Scores come out as powers of two.
        let query_scale = LOG2_E / self.score_divisor / growth * (self.query_scale)(row);
        let key_width = if self.projected == Projected::Queries { 0 } else { heads.kv * heads.size };
        let (queries_and_keys, values) = values.split_at_mut(heads.queries * heads.size + key_width);
        let values = &mut values[..key_width];
        if self.projected == Projected::QueriesKeys {
            values.copy_from_slice(&queries_and_keys[heads.queries * heads.size..]);
        }
        for head in values.chunks_exact_mut(heads.size) {
            normalize(s, head, self.norms[2]);
        }
        for (index, head) in queries_and_keys.chunks_exact_mut(heads.size).enumerate() {
            let is_key = index >= heads.queries;
            normalize(s, head, self.norms[usize::from(is_key)]);
            let scale = if is_key { 1.0 } else { query_scale };
            let (turning, still) = head.split_at_mut(self.angles.width);
            let (firsts, seconds) = turning.split_at_mut(cosines.len());
            for ((first, second), (cosine, sine)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
                let rotated = *first * cosine - *second * sine;
                *second = (*second * cosine + *first * sine) * scale;
                *first = rotated * scale;
            }
            for value in still {
                *value *= scale;
            }
        }
        if is_int8 {
            for (key, offset) in queries_and_keys[heads.queries * heads.size..].iter_mut().zip(self.key_offsets) {
                *key -= offset;
            }
            for head in queries_and_keys.chunks_exact_mut(heads.size) {
                int8::hadamard(head);
            }
        }
    }
}

#[inline(always)]
fn normalize<S: Vector>(s: S, head: &mut [f32], norm: Option<Norm>) {
    let Some(norm) = norm else { return };
    let factor = norm.factor(s, head);
    for (value, gain) in head.iter_mut().zip(norm.gain) {
        *value = *value * factor * gain;
    }
}

/// A compact slot is written into a page in `spare` first.
///
/// # Safety
///
/// Nothing else may use this slot, or `spare`.
#[inline(always)]
unsafe fn write_slot(pool: &Parts<u8>, spare: &Parts<u8>, layout: LayerLayout, slot: usize, qkv: &mut [f32]) {
    const LARGEST: f32 = 3e38;
    let heads = layout.heads;
    let kv = &mut qkv[heads.queries * heads.size..heads.width()];
    for value in kv.iter_mut() {
        *value = if value.abs() < LARGEST { *value } else { 0.0 };
    }
    let (keys, values) = kv.split_at_mut(heads.kv * heads.size);
    for (head, (key, value)) in keys.chunks_exact_mut(heads.size).zip(values.chunks_exact_mut(heads.size)).enumerate() {
        let (memory, page) = if layout.is_compact() { (spare, 0) } else { (pool, layout.first_byte(head, slot)) };
        let slot = Slot { pool: memory, layout: layout.page, page, index: slot };
        match layout.page.dtype {
            KvDtype::Bf16 => slot.write_bf16(key, value),
            KvDtype::Int8 => slot.write_int8(key, value),
        }
        if layout.is_compact() {
            layout.visit_slot(head, slot.index, slot.index, |piece, place| {
                // SAFETY: the caller has both alone.
                unsafe { pool.part(piece.clone()).copy_from_slice(spare.part(place..place + piece.len())) };
            });
        }
    }
}

/// One head's part of a slot. Only [`write_slot`] makes one, so nothing else uses its bytes.
struct Slot<'a> {
    pool: &'a Parts<'a, u8>,
    layout: PageLayout,
    /// The first byte of its page.
    page: usize,
    index: usize,
}

impl Slot<'_> {
    /// `at` is where the layout has these bytes of this slot.
    #[inline(always)]
    fn put(&self, at: usize, bytes: &[u8]) {
        let start = self.page + at;
        // SAFETY: the caller of `write_slot` has this slot alone, and the layout gives no byte to two slots.
        unsafe { self.pool.part(start..start + bytes.len()) }.copy_from_slice(bytes);
    }

    #[inline(always)]
    fn write_bf16(&self, key: &mut [f32], value: &mut [f32]) {
        for numbers in [&mut *key, &mut *value] {
            for number in numbers {
                *number = f32::from_bits(to_bf16(*number));
            }
        }
        for (pair, key) in key.as_chunks::<2>().0.iter().enumerate() {
            let halves = [key[0].to_bits() as u16, key[1].to_bits() as u16];
            self.put(self.layout.key(self.index, 2 * pair), bytemuck::bytes_of(&halves));
        }
        for (dimension, value) in value.iter().enumerate() {
            self.put(self.layout.value(self.index, dimension), &(value.to_bits() as u16).to_ne_bytes());
        }
    }

    #[inline(always)]
    fn write_int8(&self, key: &mut [f32], value: &mut [f32]) {
        let scales = u32::from(int8::round(key)) | u32::from(int8::round(value)) << 16;
        self.put(self.layout.int8_scales(self.index).start, &scales.to_ne_bytes());
        for (pair, key) in key.as_chunks::<2>().0.iter().enumerate() {
            self.put(self.layout.key(self.index, 2 * pair), &key.map(|number| number.to_bits() as u8));
        }
        for (dimension, value) in value.iter().enumerate() {
            self.put(self.layout.value(self.index, dimension), &[value.to_bits() as u8]);
        }
    }
}
