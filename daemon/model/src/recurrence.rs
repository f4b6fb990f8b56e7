//! Mixers that keep a state of a fixed size in place of keys and values.
//!
//! They go token by token in float32, so no bit depends on where a sequence is cut. A sequence's state is one array of
//! floats, which is all zeros before position 0.

use std::ops::Range;

use candle_core::Tensor;
use kvlodge_backend::{BlockId, Run};
pub(crate) use kvlodge_kernels::StateHeads;

use crate::decoder::{Decoder, LinearId, NormId, VectorId};
use crate::step::Row;

/// A causal convolution of each channel, and then a scan or nothing more. All of a decoder's have one shape.
///
/// | With | `input` gives | The result is |
/// |---|---|---|
/// | No scan | `x`, `gates`, `factors` | `gates * convolution(x * factors)` |
/// | [`Update::Delta`] | `x`, `gates`, `steps`, `strengths` | `norm(scan(silu(convolution(x)))) * silu(gates)` |
/// | [`Update::Mamba`] | `x`, `gates`, `steps` | `norm(scan(silu(convolution(x))) * silu(gates))` |
#[derive(Clone, Debug)]
pub(crate) struct Recurrence {
    pub input: LinearId,
    pub convolution: Convolution,
    pub scan: Option<Scan>,
    pub output: LinearId,
    /// The first of its floats in a sequence's state.
    pub state_start: usize,
}

/// `bias + weights[0] * x[position + 1 - taps] + ... + weights[taps - 1] * x[position]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Convolution {
    pub channels: usize,
    pub taps: usize,
    /// A row of channels for each tap.
    pub weights: VectorId,
    pub bias: Option<VectorId>,
}

/// Each value head has a matrix `S`, with a row for each value of a key. For each token:
///
/// 1. `step = softplus(steps[head] + step_bias[head])`.
/// 2. `S *= exp(-exp(log_rates[head]) * step)`.
/// 3. `S += outer(key, change)`, with the change that [`Update`] gives.
/// 4. The head's result is `query · S`.
///
/// Consecutive value heads share a key head and its query.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scan {
    pub heads: StateHeads,
    pub update: Update,
    pub log_rates: VectorId,
    pub step_bias: VectorId,
    pub norm: NormId,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Update {
    /// Gated DeltaNet. The channels are queries, keys and values.
    ///
    /// - Each query and key is divided by `sqrt(its sum of squares + 1e-6)`, and a query also by `sqrt(key size)`.
    /// - `change = sigmoid(strengths[head]) * (value - key · S)`.
    /// - The norm is of each value head, and they share its gain.
    Delta,
    /// Mamba-2. The channels are values, keys and queries, which it calls `x`, `B` and `C`.
    ///
    /// - `change = step * value`.
    /// - `skip[head] * value` is added to the result.
    /// - The norm is of each key head's value heads together, and its gain covers all.
    Mamba { skip: VectorId },
}

impl Recurrence {
    /// Of its result, and of its gates.
    pub fn width(&self) -> usize {
        self.scan.map_or(self.convolution.channels, |scan| scan.heads.value_width())
    }

    /// Its part of a sequence's state: the convolution's last `taps - 1` inputs, and then each value head's matrix.
    pub fn state(&self) -> Range<usize> {
        let matrices = self.scan.map_or(0, |scan| scan.heads.key_size * scan.heads.value_width());
        self.state_start..self.state_start + self.convolution.history() + matrices
    }

    /// Takes the decoder's gains and vectors, in float32 on any device.
    pub fn with_tensors<'a>(
        &self,
        decoder: &Decoder,
        norms: &'a [Tensor],
        vectors: &'a [Tensor],
    ) -> kvlodge_cuda::Recurrence<'a> {
        let Convolution { channels, taps, weights, bias } = self.convolution;
        let scan = self.scan.map(|scan| kvlodge_cuda::Scan {
            heads: scan.heads,
            log_rates: &vectors[scan.log_rates.0],
            step_bias: &vectors[scan.step_bias.0],
            skip: match scan.update {
                Update::Delta => None,
                Update::Mamba { skip } => Some(&vectors[skip.0]),
            },
            gain: &norms[scan.norm.0],
            epsilon: decoder.norms[scan.norm.0].epsilon,
        });
        let (weights, bias) = (&vectors[weights.0], bias.map(|bias| &vectors[bias.0]));
        kvlodge_cuda::Recurrence { channels, taps, weights, bias, scan, state_start: self.state_start }
    }
}

impl Convolution {
    /// The floats that it keeps.
    pub fn history(self) -> usize {
        (self.taps - 1) * self.channels
    }
}

/// Consecutive rows of a pass that belong to one run.
pub(crate) struct Stretch<'a> {
    run: &'a Run,
    pub rows: Range<usize>,
    /// Of the first row.
    position: usize,
}

impl<'a> Stretch<'a> {
    pub fn all(rows: &'a [Row], runs: &'a [Run]) -> impl Iterator<Item = Self> {
        let mut first = 0;
        rows.chunk_by(|a, b| a.run == b.run).map(move |own| {
            let rows = first..first + own.len();
            first = rows.end;
            Self { run: &runs[own[0].run], rows, position: own[0].position }
        })
    }

    /// Whether it begins with zeros, and not with what [`Self::state_blocks`] hold.
    pub fn begins_sequence(&self) -> bool {
        self.position == 0
    }

    pub fn state_blocks(&self) -> &'a [BlockId] {
        &self.run.states.state
    }

    /// In order, each place that the state is written to, after the rows before this one: snapshots, and then its own.
    pub fn saves(&self) -> impl Iterator<Item = (usize, &'a [BlockId])> {
        let positions = self.position + 1..=self.position + self.rows.len();
        let snapshots = self.run.states.snapshots.iter().filter(move |saved| positions.contains(&saved.position));
        let snapshots = snapshots.map(|saved| (self.rows.start + saved.position - self.position, &saved.blocks[..]));
        snapshots.chain([(self.rows.end, self.state_blocks())])
    }
}
