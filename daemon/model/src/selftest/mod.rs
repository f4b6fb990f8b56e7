//! Proves each kernel set on the processor at hand, with generated weights that the GPU's checks share.

mod gpu;
mod gpu_speed;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use kvlodge_backend::{Backend, Run, Token};
use serde_json::json;

pub use self::gpu::{GpuCheck, gpu_selftest};
pub use self::gpu_speed::{GpuSpeed, gpu_speeds};
use crate::config::Config;
use crate::error::Result;
use crate::options::{Kernels, Options, Quantization};
use crate::settings::Settings;
use crate::tensors::Source;

const VOCABULARY: usize = 2048;
const BLOCK_SIZE: usize = 16;
const TOKENS: usize = 192;
/// The last tokens, whose logits are compared and which are also run one at a time.
const DECODED: usize = 24;
const TOLERANCE: f32 = 0.015;

/// One kernel set's results.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    pub kernels: Kernels,
    pub quantization: Quantization,
    /// The distance of the logits from the portable path's, over the length of those.
    pub error: f32,
    pub tolerance: f32,
    /// Whether tokens give the same bits together as one at a time.
    pub same_bits: bool,
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
}

impl Check {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance && self.same_bits
    }
}

/// Runs a small generated model on every kernel set that this processor has. Needs no files.
pub fn selftest(threads: usize) -> Result<Vec<Check>> {
    let config = small_model()?;
    let reference = logits(&mut *load(&config, Kernels::Portable, Quantization::None, 1)?, run(0, TOKENS, DECODED))?;
    let mut checks = Vec::new();
    for kernels in Kernels::available() {
        for (quantization, tolerance) in [(Quantization::None, TOLERANCE), (Quantization::Int8, 0.05)] {
            if kernels == Kernels::Portable && quantization != Quantization::None {
                continue;
            }
            let backend = &mut *load(&config, kernels, quantization, threads)?;
            let together = logits(backend, run(0, TOKENS, DECODED))?;
            let prefill = Instant::now();
            logits(backend, run(0, TOKENS - DECODED, 1))?;
            let decode = Instant::now();
            let alone = (TOKENS - DECODED..TOKENS).map(|start| logits(backend, run(start, start + 1, 1)));
            let alone = alone.collect::<Result<Vec<_>>>()?.concat();
            let decode_seconds = decode.elapsed().as_secs_f64();
            checks.push(Check {
                kernels,
                quantization,
                error: distance(&together, &reference),
                tolerance,
                same_bits: together.iter().map(|value| value.to_bits()).eq(alone.iter().map(|value| value.to_bits())),
                prefill_tokens_per_second: (TOKENS - DECODED) as f64 / (decode - prefill).as_secs_f64(),
                decode_tokens_per_second: DECODED as f64 / decode_seconds,
            });
        }
    }
    Ok(checks)
}

fn small_model() -> Result<Config> {
    let model = json!({
        "model_type": "qwen2", "vocab_size": VOCABULARY, "hidden_size": 512, "intermediate_size": 1376,
        "num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 2,
    });
    Config::parse(&Settings::from(model), &Settings::default())
}

fn load(config: &Config, kernels: Kernels, quantization: Quantization, threads: usize) -> Result<Box<dyn Backend>> {
    let options = Options { blocks: TOKENS / BLOCK_SIZE, block_size: BLOCK_SIZE, threads, quantization, kernels };
    crate::load::backend(config, &Generated, &options).map(|(backend, _)| backend)
}

fn distance(got: &[f32], reference: &[f32]) -> f32 {
    let squares: f32 = got.iter().zip(reference).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / reference.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

fn run(start: usize, end: usize, logit_rows: usize) -> Run {
    let tokens = (start..end).map(|position| (position * position * 31 % VOCABULARY) as Token).collect();
    Run { tokens, start, blocks: (0..(TOKENS / BLOCK_SIZE) as u32).rev().collect(), logit_rows, ..Run::default() }
}

fn logits(backend: &mut dyn Backend, run: Run) -> Result<Vec<f32>> {
    let mut all = Vec::new();
    backend.forward(&[run], &mut |_, _, row| all.extend(row))?;
    Ok(all)
}

/// Has every tensor, in any shape.
struct Generated;

impl Source for Generated {
    fn check(&self, _: &str, _: &[usize]) -> Result<()> {
        Ok(())
    }

    fn read(&self, name: &str, first: usize, out: &mut [f32]) -> Result<()> {
        let mut seed = DefaultHasher::new();
        name.hash(&mut seed);
        let (seed, centre) = (seed.finish(), if name.contains("norm") { 1.0 } else { 0.0 });
        for (index, value) in (first as u64..).zip(out) {
            let mixed = (seed ^ index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            *value = centre + f32::from((mixed >> 56) as i8) / 2048.0;
        }
        Ok(())
    }
}
