//! A recurrent layer in plain candle operations, on any device: the portable form, and the CPU's reference too.

use std::ops::Range;

use candle_core::{D, Result, Tensor};
use candle_nn::ops::sigmoid;
use kvlodge_kernels::StateHeads;

const LENGTH_EPSILON: f64 = 1e-6;

/// One layer, as [`kvlodge_kernels::Recurrence`] describes it, with its weights in float32.
#[derive(Clone, Copy)]
pub struct Recurrence<'a> {
    pub channels: usize,
    pub taps: usize,
    /// A row of channels for each tap, with no shape.
    pub weights: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub scan: Option<Scan<'a>>,
    /// The first of its floats in a sequence's state.
    pub state_start: usize,
}

#[derive(Clone, Copy)]
pub struct Scan<'a> {
    pub heads: StateHeads,
    pub log_rates: &'a Tensor,
    pub step_bias: &'a Tensor,
    /// Mamba-2 has this, and Gated DeltaNet does not.
    pub skip: Option<&'a Tensor>,
    pub gain: &'a Tensor,
    pub epsilon: f32,
}

impl Scan<'_> {
    /// Into so many parts a result is cut for its norm.
    pub(crate) fn norm_groups(self) -> usize {
        if self.skip.is_some() { self.heads.keys } else { self.heads.values }
    }
}

impl Recurrence<'_> {
    /// Of its result, and of its gates.
    pub(crate) fn width(&self) -> usize {
        self.scan.map_or(self.channels, |scan| scan.heads.value_width())
    }

    pub(crate) fn input_width(&self) -> usize {
        let rest = match self.scan {
            None => self.channels,
            Some(Scan { heads, skip: Some(_), .. }) => heads.values,
            Some(Scan { heads, skip: None, .. }) => 2 * heads.values,
        };
        self.channels + self.width() + rest
    }

    /// The floats that the convolution keeps.
    pub(crate) fn history(&self) -> usize {
        (self.taps - 1) * self.channels
    }

    /// Its part of a sequence's state: the history, and then each value head's matrix.
    pub(crate) fn state(&self) -> Range<usize> {
        let matrices = self.scan.map_or(0, |scan| scan.heads.key_size * self.width());
        self.state_start..self.state_start + self.history() + matrices
    }

    /// Takes one sequence's next rows of the input product, and the layer's part of its state, both in float32.
    /// Gives a result for each row, and the state after the last.
    pub fn advance(&self, rows: &Tensor, state: &Tensor) -> Result<(Tensor, Tensor)> {
        let (channels, width) = (self.channels, self.width());
        let (inputs, gates) = (rows.narrow(1, 0, channels)?, rows.narrow(1, channels, width)?);
        let rest = rows.narrow(1, channels + width, rows.dim(1)? - channels - width)?;
        let history = state.narrow(0, 0, self.history())?;
        let Some(scan) = self.scan else {
            let (convolved, history) = self.convolve(&(inputs * rest)?, &history)?;
            return Ok(((convolved * gates)?, history));
        };

        let (convolved, history) = self.convolve(&inputs, &history)?;
        let matrices = state.narrow(0, self.history(), scan.heads.key_size * width)?;
        let (scanned, matrices) = self.scan(scan, &convolved.silu()?, &rest, &matrices)?;
        Ok((gate(scan, &scanned, &gates.silu()?)?, Tensor::cat(&[history, matrices], 0)?))
    }

    /// Also gives the new history.
    fn convolve(&self, inputs: &Tensor, history: &Tensor) -> Result<(Tensor, Tensor)> {
        let Self { channels, taps, weights, bias, .. } = *self;
        let (count, weights) = (inputs.dim(0)?, weights.reshape((taps, channels))?);
        let all = Tensor::cat(&[&history.reshape((taps - 1, channels))?, inputs], 0)?;
        let mut sums = inputs.zeros_like()?;
        if let Some(bias) = bias {
            sums = sums.broadcast_add(bias)?;
        }
        for tap in 0..taps {
            sums = (sums + all.narrow(0, tap, count)?.broadcast_mul(&weights.get(tap)?)?)?;
        }
        Ok((sums, all.narrow(0, count, taps - 1)?.flatten_all()?))
    }

    /// `rest` has the steps and any strengths. Also gives the new matrices.
    fn scan(&self, scan: Scan, channels: &Tensor, rest: &Tensor, matrices: &Tensor) -> Result<(Tensor, Tensor)> {
        let StateHeads { values: heads, key_size, value_size, .. } = scan.heads;
        let [queries, keys, values] = split(scan, channels)?;
        let count = channels.dim(0)?;
        let steps = softplus(&rest.narrow(1, 0, heads)?.broadcast_add(scan.step_bias)?)?;
        let decays = steps.broadcast_mul(&scan.log_rates.exp()?.neg()?)?.exp()?;
        let weights = match scan.skip {
            None => sigmoid(&rest.narrow(1, heads, heads)?.contiguous()?)?,
            Some(_) => steps,
        };
        let (decays, weights) = (decays.reshape((count, heads, 1, 1))?, weights.reshape((count, heads, 1, 1))?);

        let mut matrices = matrices.reshape((heads, key_size, value_size))?;
        let mut results = Vec::new();
        for row in 0..count {
            let key = keys.get(row)?;
            matrices = matrices.broadcast_mul(&decays.get(row)?)?;
            let change = match scan.skip {
                None => (values.get(row)? - key.matmul(&matrices)?)?,
                Some(_) => values.get(row)?,
            };
            matrices = (matrices + key.t()?.broadcast_mul(&change.broadcast_mul(&weights.get(row)?)?)?)?;
            results.push(queries.get(row)?.matmul(&matrices)?);
        }
        let mut results = Tensor::stack(&results, 0)?;
        if let Some(skip) = scan.skip {
            results = (results + values.broadcast_mul(&skip.reshape((heads, 1, 1))?)?)?;
        }
        Ok((results.flatten_from(1)?, matrices.flatten_all()?))
    }
}

fn gate(scan: Scan, scanned: &Tensor, gates: &Tensor) -> Result<Tensor> {
    let normalized = |rows: &Tensor| {
        let parts = rows.reshape((rows.dim(0)?, scan.norm_groups(), ()))?;
        parts.broadcast_div(&(parts.sqr()?.mean_keepdim(D::Minus1)? + f64::from(scan.epsilon))?.sqrt()?)
    };
    match scan.skip {
        None => normalized(scanned)?.broadcast_mul(scan.gain)?.flatten_from(1)? * gates,
        Some(_) => normalized(&(scanned * gates)?)?.flatten_from(1)?.broadcast_mul(scan.gain),
    }
}

/// Queries, keys and values, each with a matrix of one row for each token and value head.
fn split(scan: Scan, channels: &Tensor) -> Result<[Tensor; 3]> {
    let (heads, count) = (scan.heads, channels.dim(0)?);
    let (key_width, value_width) = (heads.key_width(), heads.value_width());
    let key_heads =
        |first: usize| channels.narrow(1, first, key_width)?.reshape((count, heads.keys, 1, heads.key_size));
    let (queries, keys, first_value) = match scan.skip {
        None => {
            let queries = (unit_length(&key_heads(0)?)? / (heads.key_size as f64).sqrt())?;
            (queries, unit_length(&key_heads(key_width)?)?, 2 * key_width)
        }
        Some(_) => (key_heads(value_width + key_width)?, key_heads(value_width)?, 0),
    };
    let repeated = |key_heads: Tensor| {
        let shared = key_heads.broadcast_as((count, heads.keys, heads.values / heads.keys, heads.key_size))?;
        shared.reshape((count, heads.values, 1, heads.key_size))
    };
    let values = channels.narrow(1, first_value, value_width)?.reshape((count, heads.values, 1, heads.value_size))?;
    Ok([repeated(queries)?, repeated(keys)?, values])
}

fn unit_length(heads: &Tensor) -> Result<Tensor> {
    heads.broadcast_div(&(heads.sqr()?.sum_keepdim(D::Minus1)? + LENGTH_EPSILON)?.sqrt()?)
}

/// In a form that cannot overflow.
fn softplus(x: &Tensor) -> Result<Tensor> {
    x.relu()? + (x.abs()?.neg()?.exp()? + 1.0)?.log()?
}
