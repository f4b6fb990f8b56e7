//! Compares the processor's kernel sets with the reference, and times them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Instant;

use kvlodge_backend::Backend;
use kvlodge_checkpoint::{Checkpoint, Code, Generated, GeneratedCodes};
use kvlodge_kernels::KvDtype;

use super::{BLOCK_SIZE, DECODED, TOKENS, TOLERANCE, distance, logits, recurrent_models, run, small_model};
use crate::config::Config;
use crate::error::Result;
use crate::load::cpu_backend;
use crate::options::{Kernels, Options, Quantization};

const INT8_TOLERANCE: f32 = 0.05;
/// What the formats of quantized checkpoints come to, each with its name.
const STORED: [(&str, GeneratedCodes); 4] = [
    ("fp8", GeneratedCodes { code: Code::E4m3, has_act_order: false }),
    ("gptq", GeneratedCodes { code: Code::Int4, has_act_order: false }),
    ("gptq-act", GeneratedCodes { code: Code::Int4, has_act_order: true }),
    ("mxfp4", GeneratedCodes { code: Code::E2m1, has_act_order: false }),
];

/// One kernel set's results.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CpuCheck {
    pub kernels: Kernels,
    /// The quantization, the format that the weights are stored in, or the model's recurrent mixer.
    pub weights: String,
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

/// One way to run the model.
#[derive(Clone, Copy)]
struct Way {
    kernels: Kernels,
    quantization: Quantization,
    kv_dtype: KvDtype,
    stored: Option<(&'static str, GeneratedCodes)>,
    /// Which of [`recurrent_models`] runs in the place of the usual one.
    recurrent: Option<usize>,
}

impl Way {
    fn all_on(kernels: Kernels, recurrent_models: usize) -> Vec<Self> {
        let usual =
            Self { kernels, quantization: Quantization::None, kv_dtype: KvDtype::Bf16, stored: None, recurrent: None };
        let mut ways = KvDtype::ALL.map(|kv_dtype| Self { kv_dtype, ..usual }).to_vec();
        if kernels != Kernels::Portable {
            ways.extend(KvDtype::ALL.map(|kv_dtype| Self { kv_dtype, quantization: Quantization::Int8, ..usual }));
            ways.push(Self { quantization: Quantization::Int4, ..usual });
            ways.extend(STORED.map(|stored| Self { stored: Some(stored), ..usual }));
            ways.extend((0..recurrent_models).map(|model| Self { recurrent: Some(model), ..usual }));
        }
        ways
    }

    fn load(self, config: &Config, threads: usize) -> Result<Box<dyn Backend>> {
        let Self { kernels, quantization, kv_dtype, .. } = self;
        let blocks = TOKENS / BLOCK_SIZE + config.layout(BLOCK_SIZE, kv_dtype).states().state_blocks;
        let options = Options { blocks, block_size: BLOCK_SIZE, threads, quantization, kv_dtype, kernels };
        let checkpoint: &dyn Checkpoint = if let Some((_, codes)) = &self.stored { codes } else { &Generated };
        cpu_backend(config, checkpoint, &options, None).map(|(backend, _)| backend)
    }
}

/// Runs a small generated model on each of these sets, as its check is asked for.
pub fn cpu_checks(sets: Vec<Kernels>, threads: usize) -> Result<impl Iterator<Item = Result<CpuCheck>>> {
    let (usual, recurrent_models) = (small_model()?, recurrent_models()?);
    let count = recurrent_models.len();
    let mut references = HashMap::new();
    Ok(sets.into_iter().flat_map(move |kernels| Way::all_on(kernels, count)).map(move |way| {
        let Way { kernels, quantization, kv_dtype, stored, recurrent } = way;
        let (format, config) = match recurrent.map(|model| &recurrent_models[model]) {
            Some((name, config)) => (Some(*name), config),
            None => (stored.map(|(name, _)| name), &usual),
        };
        // The reference rounds weights to int4 too, as that rounding would hide any other error.
        let is_int4 = quantization == Quantization::Int4;
        let reference = match references.entry((format, is_int4, kv_dtype as usize)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let quantization = if is_int4 { quantization } else { Quantization::None };
                let portable = Way { kernels: Kernels::Portable, quantization, ..way };
                unknown.insert(logits(&mut *portable.load(config, 1)?, run(0, TOKENS, DECODED))?)
            }
        };
        let backend = &mut *way.load(config, threads)?;
        let together = logits(backend, run(0, TOKENS, DECODED))?;
        let prefill = Instant::now();
        logits(backend, run(0, TOKENS - DECODED, 1))?;
        let decode = Instant::now();
        let alone = (TOKENS - DECODED..TOKENS).map(|start| logits(backend, run(start, start + 1, 1)));
        let alone = alone.collect::<Result<Vec<_>>>()?.concat();
        let decode_seconds = decode.elapsed().as_secs_f64();
        Ok(CpuCheck {
            kernels,
            weights: format.map_or(quantization.to_string(), str::to_owned),
            kv_dtype,
            error: distance(&together, reference),
            tolerance: if quantization == Quantization::None { TOLERANCE } else { INT8_TOLERANCE },
            same_bits: together.iter().map(|value| value.to_bits()).eq(alone.iter().map(|value| value.to_bits())),
            prefill_tokens_per_second: (TOKENS - DECODED) as f64 / (decode - prefill).as_secs_f64(),
            decode_tokens_per_second: DECODED as f64 / decode_seconds,
        })
    }))
}
