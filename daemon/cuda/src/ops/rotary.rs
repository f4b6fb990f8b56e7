//! Rotates queries and keys by their position, and writes keys and values into the pool.

use candle_core::{DType, Result, Tensor};
use candle_nn::ops::rms_norm;

use super::{Kernel, Ops, ROW_THREADS, expect, store};
use crate::driver::Launch;
use crate::{Batch, Heads};

pub struct Rotation<'a> {
    /// Radians a position, for each pair of a head's values.
    pub frequencies: &'a Tensor,
    /// Of an RMS norm that comes first: for query heads, and for key heads.
    pub gains: Option<[&'a Tensor; 2]>,
    pub epsilon: f32,
    /// For a model whose scores are not divided by the root of the head size, as attention divides them.
    pub query_scale: f32,
}

impl Ops {
    /// A row of `qkv` has the query, key and value heads in f32. `queries` gets the first of these, in bf16.
    pub fn rotate_and_store(
        &self,
        batch: &Batch,
        layer: usize,
        qkv: &Tensor,
        rotation: &Rotation,
        queries: &Tensor,
    ) -> Result<()> {
        let Heads { queries: heads, kv, size } = batch.pool.heads;
        let rows = batch.rows.len();
        expect(qkv, DType::F32, &[rows, (heads + 2 * kv) * size])?;
        expect(queries, DType::BF16, &[rows, heads * size])?;
        expect(rotation.frequencies, DType::F32, &[size / 2])?;
        rotation.gains.iter().flatten().try_for_each(|gain| expect(gain, DType::F32, &[size]))?;
        let layer_line = batch.pool.layer_line(layer)?;
        if !self.is_fused(Kernel::Rotary) {
            return portable(batch, layer_line, &qkv.reshape((rows, (), size))?, rotation, queries);
        }
        let empty = rotation.frequencies.narrow(0, 0, 0)?;
        let [query_gain, key_gain] = rotation.gains.unwrap_or([&empty; 2]);
        let shared_bytes = size * size_of::<f32>();
        let launch = Launch { kernel: "rotate_and_store", blocks: rows, threads: ROW_THREADS, shared_bytes };
        let spans = [qkv, &batch.places, rotation.frequencies, query_gain, key_gain, queries, &batch.pool.lines];
        // SAFETY: the sizes and types are checked above, and a batch's lines are inside its pool.
        unsafe {
            self.gpu.launch(launch, &spans, &[layer_line, heads, kv, size], &[rotation.epsilon, rotation.query_scale])
        }
    }
}

fn portable(batch: &Batch, layer_line: usize, qkv: &Tensor, rotation: &Rotation, queries: &Tensor) -> Result<()> {
    let Heads { queries: heads, kv, .. } = batch.pool.heads;
    let positions = Tensor::from_iter(batch.rows.iter().map(|[position, _]| *position as f32), qkv.device())?;
    let angles = positions.reshape(((), 1, 1))?.broadcast_mul(rotation.frequencies)?;
    let cosines = angles.cos()?;
    let sines = angles.sin()?;
    let rotate = |which: usize, first: usize, count: usize| {
        let mut heads = qkv.narrow(1, first, count)?.contiguous()?;
        if let Some(gains) = rotation.gains {
            heads = rms_norm(&heads, gains[which], rotation.epsilon)?;
        }
        let halves = heads.chunk(2, 2)?;
        let times = |half: usize, factors: &Tensor| halves[half].broadcast_mul(factors);
        Tensor::cat(&[(times(0, &cosines)? - times(1, &sines)?)?, (times(1, &cosines)? + times(0, &sines)?)?], 2)
    };
    store(queries, &(rotate(0, 0, heads)? * f64::from(rotation.query_scale))?)?;
    let lines = Tensor::cat(&[rotate(1, heads, kv)?, qkv.narrow(1, heads + kv, kv)?.contiguous()?], 1)?;
    let lines = lines.to_dtype(DType::BF16)?.contiguous()?.flatten_from(1)?;
    let mut row = 0;
    for neighbours in batch.rows.chunk_by(|[_, a], [_, b]| a + 1 == *b) {
        let [_, line] = neighbours[0];
        batch.pool.lines.slice_set(&lines.narrow(0, row, neighbours.len())?, 0, line as usize + layer_line)?;
        row += neighbours.len();
    }
    Ok(())
}
