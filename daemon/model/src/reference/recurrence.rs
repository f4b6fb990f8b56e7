//! A [`Recurrence`] in plain candle operations, on any device.

use candle_core::{D, Result, Tensor};
use candle_nn::ops::sigmoid;

use crate::decoder::{Decoder, VectorId};
use crate::recurrence::{Convolution, Recurrence, Scan, StateHeads, Update};

const LENGTH_EPSILON: f64 = 1e-6;

/// One layer, with the decoder's gains and vectors in float32.
pub(crate) struct Recurrent<'a> {
    pub decoder: &'a Decoder,
    pub norms: &'a [Tensor],
    pub vectors: &'a [Tensor],
    pub recurrence: &'a Recurrence,
}

impl Recurrent<'_> {
    /// Takes one sequence's next rows of the input product, and the layer's part of its state, both in float32.
    /// Gives a result for each row, and the state after the last.
    pub fn advance(&self, rows: &Tensor, state: &Tensor) -> Result<(Tensor, Tensor)> {
        let Recurrence { convolution, scan, .. } = *self.recurrence;
        let (channels, width) = (convolution.channels, self.recurrence.width());
        let (inputs, gates) = (rows.narrow(1, 0, channels)?, rows.narrow(1, channels, width)?);
        let rest = rows.narrow(1, channels + width, rows.dim(1)? - channels - width)?;
        let history = state.narrow(0, 0, convolution.history())?;
        let Some(scan) = scan else {
            let (convolved, history) = self.convolve(&(inputs * rest)?, &history)?;
            return Ok(((convolved * gates)?, history));
        };

        let (convolved, history) = self.convolve(&inputs, &history)?;
        let matrices = state.narrow(0, convolution.history(), scan.heads.key_size * width)?;
        let (scanned, matrices) = self.scan(scan, &convolved.silu()?, &rest, &matrices)?;
        Ok((self.gate(scan, &scanned, &gates.silu()?)?, Tensor::cat(&[history, matrices], 0)?))
    }

    fn vector(&self, vector: VectorId) -> &Tensor {
        &self.vectors[vector.0]
    }

    /// Also gives the new history.
    fn convolve(&self, inputs: &Tensor, history: &Tensor) -> Result<(Tensor, Tensor)> {
        let Convolution { channels, taps, weights, bias } = self.recurrence.convolution;
        let (count, weights) = (inputs.dim(0)?, self.vector(weights).reshape((taps, channels))?);
        let all = Tensor::cat(&[&history.reshape((taps - 1, channels))?, inputs], 0)?;
        let mut sums = inputs.zeros_like()?;
        if let Some(bias) = bias {
            sums = sums.broadcast_add(self.vector(bias))?;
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
        let steps = softplus(&rest.narrow(1, 0, heads)?.broadcast_add(self.vector(scan.step_bias))?)?;
        let decays = steps.broadcast_mul(&self.vector(scan.log_rates).exp()?.neg()?)?.exp()?;
        let weights = match scan.update {
            Update::Delta => sigmoid(&rest.narrow(1, heads, heads)?.contiguous()?)?,
            Update::Mamba { .. } => steps,
        };
        let (decays, weights) = (decays.reshape((count, heads, 1, 1))?, weights.reshape((count, heads, 1, 1))?);

        let mut matrices = matrices.reshape((heads, key_size, value_size))?;
        let mut results = Vec::new();
        for row in 0..count {
            let key = keys.get(row)?;
            matrices = matrices.broadcast_mul(&decays.get(row)?)?;
            let change = match scan.update {
                Update::Delta => (values.get(row)? - key.matmul(&matrices)?)?,
                Update::Mamba { .. } => values.get(row)?,
            };
            matrices = (matrices + key.t()?.broadcast_mul(&change.broadcast_mul(&weights.get(row)?)?)?)?;
            results.push(queries.get(row)?.matmul(&matrices)?);
        }
        let mut results = Tensor::stack(&results, 0)?;
        if let Update::Mamba { skip } = scan.update {
            results = (results + values.broadcast_mul(&self.vector(skip).reshape((heads, 1, 1))?)?)?;
        }
        Ok((results.flatten_from(1)?, matrices.flatten_all()?))
    }

    fn gate(&self, scan: Scan, scanned: &Tensor, gates: &Tensor) -> Result<Tensor> {
        let (gain, epsilon) = (&self.norms[scan.norm.0], f64::from(self.decoder.norms[scan.norm.0].epsilon));
        let normalized = |rows: &Tensor, parts: usize| {
            let parts = rows.reshape((rows.dim(0)?, parts, ()))?;
            parts.broadcast_div(&(parts.sqr()?.mean_keepdim(D::Minus1)? + epsilon)?.sqrt()?)
        };
        match scan.update {
            Update::Delta => normalized(scanned, scan.heads.values)?.broadcast_mul(gain)?.flatten_from(1)? * gates,
            Update::Mamba { .. } => {
                normalized(&(scanned * gates)?, scan.heads.keys)?.flatten_from(1)?.broadcast_mul(gain)
            }
        }
    }
}

/// Queries, keys and values, each with a matrix of one row for each token and value head.
fn split(scan: Scan, channels: &Tensor) -> Result<[Tensor; 3]> {
    let (heads, count) = (scan.heads, channels.dim(0)?);
    let (key_width, value_width) = (heads.key_width(), heads.value_width());
    let key_heads =
        |first: usize| channels.narrow(1, first, key_width)?.reshape((count, heads.keys, 1, heads.key_size));
    let (queries, keys, first_value) = match scan.update {
        Update::Delta => {
            let queries = (unit_length(&key_heads(0)?)? / (heads.key_size as f64).sqrt())?;
            (queries, unit_length(&key_heads(key_width)?)?, 2 * key_width)
        }
        Update::Mamba { .. } => (key_heads(value_width + key_width)?, key_heads(value_width)?, 0),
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
