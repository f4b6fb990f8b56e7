//! Compares the processor's kernel sets with the reference, and times them.

use std::time::Instant;

use kvlodge_backend::Backend;
use kvlodge_checkpoint::Generated;
use kvlodge_kernels::{KvDtype, Set};

use super::{BLOCK_SIZE, DECODED, TOKENS, TOLERANCE, distance, logits, run, small_model};
use crate::config::Config;
use crate::error::Result;
use crate::load::cpu_backend;
use crate::options::{Kernels, Options, Quantization};

const INT8_TOLERANCE: f32 = 0.05;
/// Activations in bf16 tip the rounding of many keys and values to the next byte.
const TIPPED_BYTES_TOLERANCE: f32 = 0.025;

/// One kernel set's results.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CpuCheck {
    pub kernels: Kernels,
    pub quantization: Quantization,
    pub kv_dtype: KvDtype,
    /// The distance of the logits from the reference's with the same dtype, over the length of those.
    pub error: f32,
    pub tolerance: f32,
    /// Whether tokens give the same bits together as one at a time.
    pub same_bits: bool,
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
}

impl CpuCheck {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance && self.same_bits
    }
}

/// Runs a small generated model on each of these sets, as its check is asked for.
pub fn cpu_checks(sets: Vec<Kernels>, threads: usize) -> Result<impl Iterator<Item = Result<CpuCheck>>> {
    let config = small_model()?;
    let reference = |dtype| -> Result<Vec<f32>> {
        let mut portable = load(&config, Kernels::Portable, Quantization::None, dtype, 1)?;
        logits(&mut *portable, run(0, TOKENS, DECODED))
    };
    let references = [reference(KvDtype::Bf16)?, reference(KvDtype::Int8)?];
    let ways = sets.into_iter().flat_map(|kernels| [(kernels, Quantization::None), (kernels, Quantization::Int8)]);
    let ways = ways.filter(|way| *way != (Kernels::Portable, Quantization::Int8));
    let ways = ways.flat_map(|(kernels, quantization)| KvDtype::ALL.map(|dtype| (kernels, quantization, dtype)));
    Ok(ways.map(move |(kernels, quantization, kv_dtype)| {
        let backend = &mut *load(&config, kernels, quantization, kv_dtype, threads)?;
        let together = logits(backend, run(0, TOKENS, DECODED))?;
        let prefill = Instant::now();
        logits(backend, run(0, TOKENS - DECODED, 1))?;
        let decode = Instant::now();
        let alone = (TOKENS - DECODED..TOKENS).map(|start| logits(backend, run(start, start + 1, 1)));
        let alone = alone.collect::<Result<Vec<_>>>()?.concat();
        let decode_seconds = decode.elapsed().as_secs_f64();
        Ok(CpuCheck {
            kernels,
            quantization,
            kv_dtype,
            error: distance(&together, &references[kv_dtype as usize]),
            tolerance: tolerance(kernels, quantization, kv_dtype),
            same_bits: together.iter().map(|value| value.to_bits()).eq(alone.iter().map(|value| value.to_bits())),
            prefill_tokens_per_second: (TOKENS - DECODED) as f64 / (decode - prefill).as_secs_f64(),
            decode_tokens_per_second: DECODED as f64 / decode_seconds,
        })
    }))
}

fn tolerance(kernels: Kernels, quantization: Quantization, kv_dtype: KvDtype) -> f32 {
    match (quantization, kv_dtype) {
        (Quantization::Int8, _) => INT8_TOLERANCE,
        (_, KvDtype::Int8) if kernels.set() == Some(Set::Avx512Bf16) => TIPPED_BYTES_TOLERANCE,
        _ => TOLERANCE,
    }
}

fn load(
    config: &Config,
    kernels: Kernels,
    quantization: Quantization,
    kv_dtype: KvDtype,
    threads: usize,
) -> Result<Box<dyn Backend>> {
    let options =
        Options { blocks: TOKENS / BLOCK_SIZE, block_size: BLOCK_SIZE, threads, quantization, kv_dtype, kernels };
    cpu_backend(config, &Generated, &options).map(|(backend, _)| backend)
}
