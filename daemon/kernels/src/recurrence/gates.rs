//! Gates on rows of floats, and what else a scan does to each row alone.

use super::{Scan, StateUpdate};
use crate::activation::{Activation, sigmoid};
use crate::cpu::Cpu;
use crate::memory::Parts;
use crate::packing::{GROUP, padded};
use crate::rows::{Norm, Rows};
use crate::set::{compiled_for, with_vectors};
use crate::vector::Vector;

const LENGTH_EPSILON: f32 = 1e-6;
/// A smaller decay counts as zero, which keeps slow subnormal numbers out of the state.
const LEAST_LOG_DECAY: f32 = -44.0;

impl Cpu {
    /// Multiplies each value of the first `count` rows by the sigmoid of its gate, from the column `first` on.
    pub fn gate_by_sigmoid(&mut self, rows: &mut Rows, count: usize, (gates, first): (&Rows, usize)) {
        let vectors = self.packing.vectors;
        self.change_rows(rows, count, |row, values| {
            let gates = &gates.row(row)[first..][..values.len()];
            with_vectors!(vectors, |s| compiled_for!(s, {
                for (values, gates) in values.chunks_mut(GROUP).zip(gates.chunks(GROUP)) {
                    multiply(values, &sigmoid(s, &padded(gates)));
                }
            }));
        });
    }

    /// Adds the first `count` rows of `from`, each times the sigmoid of its one gate, to `to`, and leaves zeros.
    pub fn add_gated(&mut self, from: &mut Rows, count: usize, gates: &Rows, to: &mut Rows) {
        self.change_rows(to, count, |row, sums| {
            let weight = logistic(gates.row(row)[0]);
            for (sum, value) in sums.iter_mut().zip(from.row(row)) {
                *sum += weight * value;
            }
        });
        self.change_rows(from, count, |_, values| values.fill(0.0));
    }

    /// Turns the convolution's results into queries, keys and values, and puts the decays and weights after them.
    pub(super) fn prepare_scan(&mut self, scan: Scan, input: &Rows, count: usize, convolved: &mut Rows) {
        let (heads, vectors) = (scan.heads, self.packing.vectors);
        self.change_rows(convolved, count, |row, values| {
            let (channels, factors) = values.split_at_mut(heads.channels());
            with_vectors!(vectors, |s| compiled_for!(s, {
                for values in channels.chunks_mut(GROUP) {
                    put(values, &Activation::Silu.apply(s, &padded(values), &[1.0; GROUP]));
                }
                if matches!(scan.update, StateUpdate::Delta) {
                    let (queries, rest) = channels.split_at_mut(heads.key_width());
                    set_lengths(s, queries, heads.key_size, (heads.key_size as f32).sqrt().recip());
                    set_lengths(s, &mut rest[..heads.key_width()], heads.key_size, 1.0);
                }
            }));
            set_factors(scan, &input.row(row)[heads.channels() + heads.value_width()..], factors);
        });
    }

    /// Applies the norm and the gates.
    pub(super) fn finish_scan(&mut self, scan: Scan, input: &Rows, count: usize, results: &mut Rows) {
        let (heads, norm, vectors) = (scan.heads, scan.norm, self.packing.vectors);
        self.change_rows(results, count, |row, values| {
            let gates = &input.row(row)[heads.channels()..][..values.len()];
            with_vectors!(vectors, |s| compiled_for!(
                s,
                match scan.update {
                    StateUpdate::Delta => {
                        for head in values.chunks_exact_mut(heads.value_size) {
                            normalize(s, head, norm);
                        }
                        gate_by_silu(s, values, gates);
                    }
                    StateUpdate::Mamba { .. } => {
                        gate_by_silu(s, values, gates);
                        let width = heads.value_width() / heads.keys;
                        for (part, gain) in values.chunks_exact_mut(width).zip(norm.gain.chunks_exact(width)) {
                            normalize(s, part, Norm { gain, ..norm });
                        }
                    }
                }
            ));
        });
    }

    /// Gives `work` each of the first `count` rows, with its number.
    pub(super) fn change_rows(&mut self, rows: &mut Rows, count: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        let (width, stride, values) = (rows.width, rows.stride, Parts::new(&mut rows.values));
        // SAFETY: only one task has each row.
        self.each_row(count, |row| work(row, unsafe { values.part(row * stride..row * stride + width) }));
    }
}

/// From a row's steps and any strengths: each value head's decay, and then the weight of each one's change.
fn set_factors(scan: Scan, inputs: &[f32], factors: &mut [f32]) {
    let heads = scan.heads.values;
    for head in 0..heads {
        let step = softplus(inputs[head] + scan.step_bias[head]);
        let log_decay = -scan.log_rates[head].exp() * step;
        factors[head] = if log_decay < LEAST_LOG_DECAY { 0.0 } else { log_decay.exp() };
        factors[heads + head] = match scan.update {
            StateUpdate::Delta => logistic(inputs[heads + head]),
            StateUpdate::Mamba { .. } => step,
        };
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

fn logistic(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

#[inline(always)]
pub(super) fn multiply(values: &mut [f32], factors: &[f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}

/// As much of a group as fits.
#[inline(always)]
pub(super) fn put(values: &mut [f32], group: &[f32; GROUP]) {
    match values.first_chunk_mut() {
        Some(whole) => *whole = *group,
        None => values.copy_from_slice(&group[..values.len()]),
    }
}

#[inline(always)]
fn gate_by_silu<S: Vector>(s: S, values: &mut [f32], gates: &[f32]) {
    for (values, gates) in values.chunks_mut(GROUP).zip(gates.chunks(GROUP)) {
        put(values, &Activation::Silu.apply(s, &padded(gates), &padded(values)));
    }
}

#[inline(always)]
fn normalize<S: Vector>(s: S, values: &mut [f32], norm: Norm) {
    let factor = norm.factor(s, values);
    for (value, gain) in values.iter_mut().zip(norm.gain) {
        *value *= factor * gain;
    }
}

/// Gives each head of `size` values this length.
#[inline(always)]
fn set_lengths<S: Vector>(s: S, heads: &mut [f32], size: usize, length: f32) {
    // A norm divides by the root of the mean square, and this by the root of the sum.
    let norm = Norm { gain: &[], epsilon: LENGTH_EPSILON / size as f32 };
    let scale = length / (size as f32).sqrt();
    for head in heads.chunks_exact_mut(size) {
        let factor = norm.factor(s, head) * scale;
        for value in head {
            *value *= factor;
        }
    }
}
