//! Recurrent layers, over states in the pool.

use candle_core::{DType, Result, Tensor, bail};

use super::{Kernel, Ops, REDUCE_BYTES, expect, store};
use crate::driver::{Launch, int};
use crate::{Recurrence, Scan, StateBatch};

const THREADS: usize = 128;
/// Of a matrix, that one block of the scan takes.
const BLOCK_COLUMNS: usize = 32;
/// As many rows of a matrix as the scan has registers for.
pub const LARGEST_FUSED_KEY: usize = 128;

/// Floats for the fused kernels to work in, with no shape.
pub struct RecurrenceScratch<'a> {
    /// For each row, as many as there are channels.
    pub convolved: &'a Tensor,
    /// For each row, as many as its result has.
    pub scanned: &'a Tensor,
}

fn launch(kernel: &'static str, blocks: usize) -> Launch {
    Launch { kernel, blocks, threads: THREADS as u32, shared_bytes: REDUCE_BYTES }
}

impl Ops {
    /// Takes rows in f32 through a layer, into bf16. Advances their states, and saves them where the batch says.
    pub fn recur(
        &self,
        batch: &StateBatch,
        layer: &Recurrence,
        input: &Tensor,
        scratch: &RecurrenceScratch,
        out: &Tensor,
    ) -> Result<()> {
        let (rows, channels, stride) = (batch.row_count, layer.channels, layer.input_width());
        expect(input, DType::F32, &[rows, stride])?;
        expect(out, DType::BF16, &[rows, layer.width()])?;
        expect(layer.weights, DType::F32, &[layer.taps * channels])?;
        let bias = self.optional(layer.bias, &[channels])?;
        if layer.taps < 2 || layer.state().end > batch.floats {
            bail!("a layer's state does not fit its blocks");
        }
        if !self.is_fused(Kernel::Recurrence) || layer.scan.is_some_and(|scan| scan.heads.key_size > LARGEST_FUSED_KEY)
        {
            return portable(batch, layer, input, out);
        }
        // The kernels number these in 32 bits, and the scan looks a little past the last of its state.
        int(rows * channels + THREADS)?;
        int(layer.state().end + (LARGEST_FUSED_KEY + 4) * layer.width() + batch.pool.block_floats())?;

        let convolved = &scratch.convolved.narrow(0, 0, if layer.scan.is_some() { rows * channels } else { 0 })?;
        expect(convolved, DType::F32, convolved.dims())?;
        let [tables, sequences, saves] = &batch.lists;
        let common = [input, &batch.pool.lines, tables, sequences, saves];
        let spans = [&common[..], &[&batch.owners, layer.weights, bias, convolved, out]].concat();
        let has_factors = layer.scan.is_none().into();
        let ints = [stride, channels, layer.taps, batch.pool.block_floats(), layer.state_start, has_factors];
        let for_channels = |kernel, count: usize| launch(kernel, (count * channels).div_ceil(THREADS));
        // SAFETY: the sizes and types are checked above, and a batch names only its own rows and blocks of its pool.
        unsafe {
            self.gpu.launch(for_channels("convolve", rows), &spans, &ints, &[])?;
            self.gpu.launch(for_channels("save_inputs", batch.sequences.len()), &common, &ints, &[])?;
        }
        let Some(scan) = layer.scan else { return Ok(()) };

        let Scan { heads, log_rates, step_bias, gain, epsilon, .. } = scan;
        let (width, is_mamba) = (heads.value_width(), scan.skip.is_some());
        if channels != heads.channels() || !heads.values.is_multiple_of(heads.keys) {
            bail!("cannot scan {channels} channels with {heads:?}");
        }
        let scanned = &scratch.scanned.narrow(0, 0, rows * width)?;
        expect(scanned, DType::F32, &[rows * width])?;
        expect(log_rates, DType::F32, &[heads.values])?;
        expect(step_bias, DType::F32, &[heads.values])?;
        expect(gain, DType::F32, &[if is_mamba { width } else { heads.value_size }])?;
        let skips = self.optional(scan.skip, &[heads.values])?;
        let spans = [&common[..], &[convolved, log_rates, step_bias, skips, scanned]].concat();
        let sizes = [stride, heads.keys, heads.values, heads.key_size, heads.value_size];
        let ints = [&sizes[..], &[batch.pool.block_floats(), layer.state_start + layer.history()]].concat();
        let strips = batch.sequences.len() * heads.values * heads.value_size.div_ceil(BLOCK_COLUMNS);
        let groups = scan.norm_groups();
        let norm_ints = [stride, channels, width, width / groups, is_mamba.into()];
        // SAFETY: as above.
        unsafe {
            self.gpu.launch(launch("scan", strips), &spans, &ints, &[])?;
            self.gpu.launch(launch("gate_scanned", rows * groups), &[input, scanned, gain, out], &norm_ints, &[epsilon])
        }
    }
}

fn portable(batch: &StateBatch, layer: &Recurrence, input: &Tensor, out: &Tensor) -> Result<()> {
    let floats = layer.state();
    let mut done = 0;
    for sequence in &batch.sequences {
        let mut state = match sequence.saves.last() {
            Some((_, own)) if !sequence.is_new => batch.pool.read_state(own, floats.clone())?,
            _ => Tensor::zeros(floats.len(), DType::F32, input.device())?,
        };
        for &(end, blocks) in &sequence.saves {
            if end > done {
                let (results, advanced) = layer.advance(&input.narrow(0, done, end - done)?, &state)?;
                store(&out.narrow(0, done, end - done)?, &results)?;
                state = advanced;
                done = end;
            }
            batch.pool.write_state(blocks, floats.start, &state)?;
        }
    }
    Ok(())
}
