//! Takes rows through a matrix for each value head.
//!
//! A matrix's columns do not meet, so a task takes one strip of them, which stays in a core's first cache. A state holds
//! each head's strips one after another.

use std::ops::Range;

use super::gates::put;
use super::plan::States;
use crate::cpu::Cpu;
use crate::memory::Parts;
use crate::packing::{GROUP, padded};
use crate::rows::{Norm, Rows};
use crate::set::{compiled_for, with_vectors};
use crate::vector::{Vector, prefetch};

/// The vectors of a strip's row, with the fewest lanes of any set.
const MOST_VECTORS: usize = GROUP / 4;
const LINE_FLOATS: usize = 16;
/// Rows are too far apart for the processor to fetch them by itself.
const ROWS_AHEAD: usize = 3;

/// Each value head has a matrix of `key_size` rows and `value_size` columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateHeads {
    /// Of keys, and as many of queries. It divides `values`.
    pub keys: usize,
    pub values: usize,
    pub key_size: usize,
    pub value_size: usize,
}

impl StateHeads {
    /// So that a strip fits a thread's own memory.
    pub const LARGEST_SIZE: usize = 2048;

    pub fn key_width(self) -> usize {
        self.keys * self.key_size
    }

    pub fn value_width(self) -> usize {
        self.values * self.value_size
    }

    /// Of queries, keys and values.
    pub fn channels(self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}

/// For each token, a matrix decays and gains `outer(key, change)`. The head's result is then `query · matrix`.
#[derive(Clone, Copy)]
pub struct Scan<'a> {
    pub heads: StateHeads,
    pub update: StateUpdate<'a>,
    /// A head decays by `exp(-exp(log_rate) * step)`, where `step = softplus(its input + step_bias)`.
    pub log_rates: &'a [f32],
    pub step_bias: &'a [f32],
    pub norm: Norm<'a>,
}

#[derive(Clone, Copy)]
pub enum StateUpdate<'a> {
    /// `change = sigmoid(strength) * (value - key · matrix)`. The channels are queries, keys and values.
    Delta,
    /// `change = step * value`, and the result gains `skip * value`. The channels are values, keys and queries.
    Mamba { skip: &'a [f32] },
}

type Strip = [[f32; GROUP]];

/// Where one strip's inputs are in a row.
struct Places {
    head: usize,
    query: Range<usize>,
    key: Range<usize>,
    values: Range<usize>,
    decay: usize,
    weight: usize,
}

impl Places {
    /// `columns` are counted over all value heads.
    fn new(scan: Scan, columns: &Range<usize>) -> Self {
        let heads = scan.heads;
        let [queries, keys, values] = match scan.update {
            StateUpdate::Delta => [0, heads.key_width(), 2 * heads.key_width()],
            StateUpdate::Mamba { .. } => [heads.value_width() + heads.key_width(), heads.value_width(), 0],
        };
        let head = columns.start / heads.value_size;
        let first = head / (heads.values / heads.keys) * heads.key_size;
        Self {
            head,
            query: queries + first..queries + first + heads.key_size,
            key: keys + first..keys + first + heads.key_size,
            values: values + columns.start..values + columns.end,
            decay: heads.channels() + head,
            weight: heads.channels() + heads.values + head,
        }
    }

    #[inline(always)]
    fn fetch(&self, row: &[f32]) {
        for part in [&self.query, &self.key, &self.values] {
            for at in part.clone().step_by(LINE_FLOATS) {
                prefetch(row.as_ptr().wrapping_add(at).cast());
            }
        }
        prefetch(row.as_ptr().wrapping_add(self.decay).cast());
        prefetch(row.as_ptr().wrapping_add(self.weight).cast());
    }
}

impl Cpu {
    /// The layer's matrices begin at `first_float` of its state.
    pub(super) fn scan(&mut self, states: &States, first_float: usize, scan: Scan, input: &Rows, results: &mut Rows) {
        let StateHeads { values: heads, key_size, value_size, .. } = scan.heads;
        assert_eq!(results.width, scan.heads.value_width());
        let (strips, vectors) = (value_size.div_ceil(GROUP), self.packing.vectors);
        let (stride, results) = (results.stride, Parts::new(&mut results.values));
        self.threads.run(states.sequences() * heads * strips, &|task, scratch| {
            let (sequence, head) = (task / strips / heads, task / strips % heads);
            let first = head * value_size + task % strips * GROUP;
            let columns = first..(first + GROUP).min((head + 1) * value_size);
            let (places, first_float) = (Places::new(scan, &columns), first_float + first * key_size);
            let strip = &mut scratch.as_chunks_mut().0[..key_size];
            // SAFETY: only this task has these columns of this sequence.
            unsafe { load(states, sequence, first_float, columns.len(), strip) };
            for (rows, blocks) in states.saves(sequence) {
                let take = |row: usize, values: &[f32; GROUP]| {
                    // SAFETY: as above, and no other sequence has this row.
                    put(unsafe { results.part(row * stride + columns.start..row * stride + columns.end) }, values);
                };
                with_vectors!(vectors, |s| compiled_for!(
                    s,
                    advance(s, scan.update, &places, input, rows, strip, take)
                ));
                // SAFETY: as above.
                unsafe { save(states, blocks, first_float, columns.len(), strip) };
            }
        });
    }
}

/// A head's last strip may have fewer columns than a group, and is stored without the others.
///
/// # Safety
///
/// As for [`States::read`].
unsafe fn load(states: &States, sequence: usize, first: usize, width: usize, strip: &mut Strip) {
    if width == GROUP {
        // SAFETY: the caller has the strip alone.
        return unsafe { states.read(sequence, first, strip.as_flattened_mut()) };
    }
    for (index, row) in strip.iter_mut().enumerate() {
        row.fill(0.0);
        // SAFETY: as above.
        unsafe { states.read(sequence, first + index * width, &mut row[..width]) };
    }
}

/// # Safety
///
/// As for [`States::write`].
unsafe fn save(states: &States, blocks: &[u32], first: usize, width: usize, strip: &Strip) {
    if width == GROUP {
        // SAFETY: the caller has the strip alone.
        return unsafe { states.write(blocks, first, strip.as_flattened()) };
    }
    for (index, row) in strip.iter().enumerate() {
        // SAFETY: as above.
        unsafe { states.write(blocks, first + index * width, &row[..width]) };
    }
}

/// Gives `take` each row's result.
#[inline(always)]
fn advance<S: Vector>(
    s: S,
    update: StateUpdate,
    places: &Places,
    input: &Rows,
    rows: Range<usize>,
    strip: &mut Strip,
    take: impl Fn(usize, &[f32; GROUP]),
) {
    if rows.is_empty() {
        return;
    }
    let key_of = |row: usize| &input.row(row.min(rows.end - 1))[places.key.clone()];
    // What the strip gives for the coming token's key.
    let mut recalled =
        if matches!(update, StateUpdate::Delta) { recall(s, strip, key_of(rows.start)) } else { [0.0; GROUP] };
    for row in rows.clone() {
        if row + ROWS_AHEAD < rows.end {
            places.fetch(input.row(row + ROWS_AHEAD));
        }
        let inputs = input.row(row);
        let (values, decay, weight) =
            (padded(&inputs[places.values.clone()]), inputs[places.decay], inputs[places.weight]);
        let mut change = [0.0; GROUP];
        for (column, change) in change.iter_mut().enumerate() {
            *change = weight * (values[column] - decay * recalled[column]);
        }
        let query = &inputs[places.query.clone()];
        match update {
            StateUpdate::Delta => {
                // One sweep serves this token's query and the next one's key.
                let [result, next] = sweep(s, strip, decay, key_of(row), &change, [query, key_of(row + 1)]);
                recalled = next;
                take(row, &result);
            }
            StateUpdate::Mamba { skip } => {
                let [mut result] = sweep(s, strip, decay, key_of(row), &change, [query]);
                for (column, result) in result.iter_mut().enumerate() {
                    *result += skip[places.head] * values[column];
                }
                take(row, &result);
            }
        }
    }
}

/// `key · strip`, summed as [`sweep`] does.
#[inline(always)]
fn recall<S: Vector>(s: S, strip: &Strip, key: &[f32]) -> [f32; GROUP] {
    let mut sums = [s.splat(0.0); MOST_VECTORS];
    for (index, row) in strip.iter().enumerate() {
        let key = s.splat(key[index]);
        for (vector, sum) in sums[..GROUP / S::LANES].iter_mut().enumerate() {
            *sum = s.mul_add(key, s.load(&row[vector * S::LANES..]), *sum);
        }
    }
    stored(s, &sums)
}

/// Makes the strip `decay * strip + outer(key, change)`, and gives its product with each of `probes`.
#[inline(always)]
fn sweep<S: Vector, const N: usize>(
    s: S,
    strip: &mut Strip,
    decay: f32,
    key: &[f32],
    change: &[f32; GROUP],
    probes: [&[f32]; N],
) -> [[f32; GROUP]; N] {
    assert!(key.len() == strip.len() && probes[0].len() == strip.len() && probes[N - 1].len() == strip.len());
    let decay = s.splat(decay);
    let mut sums = [[s.splat(0.0); MOST_VECTORS]; N];
    for (index, row) in strip.iter_mut().enumerate() {
        let key = s.splat(key[index]);
        for vector in 0..GROUP / S::LANES {
            let at = vector * S::LANES;
            let updated = s.mul_add(key, s.load(&change[at..]), s.mul(decay, s.load(&row[at..])));
            s.store(&mut row[at..], updated);
            // With `zip`, the sums would not stay in registers.
            for (probe, sums) in sums.iter_mut().enumerate() {
                sums[vector] = s.mul_add(s.splat(probes[probe][index]), updated, sums[vector]);
            }
        }
    }
    let mut products = [[0.0; GROUP]; N];
    for (probe, product) in products.iter_mut().enumerate() {
        *product = stored(s, &sums[probe]);
    }
    products
}

#[inline(always)]
fn stored<S: Vector>(s: S, vectors: &[S::V; MOST_VECTORS]) -> [f32; GROUP] {
    let mut values = [0.0; GROUP];
    for (index, &vector) in vectors[..GROUP / S::LANES].iter().enumerate() {
        s.store(&mut values[index * S::LANES..], vector);
    }
    values
}
