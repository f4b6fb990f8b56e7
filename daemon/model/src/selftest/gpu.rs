//! Proves the GPU at hand: each fused kernel on several shapes, and then a whole model against the CPU.

use kvlodge_cuda::{Comparison, Gpu, Heads, Kernel, Verdict};

use super::{BLOCK_SIZE, DECODED, Generated, TOKENS, TOLERANCE, distance, logits, reference, small_model};
use crate::error::Result;
use crate::gpu::OnGpu;
use crate::options::GpuOptions;
use crate::weights::Weights;

/// Both head sizes, groups of query heads that do and do not divide a tile, and blocks that do and do not.
const SHAPES: [Comparison; 3] = [
    Comparison { heads: Heads { queries: 8, kv: 2, size: 64 }, hidden: 2048, intermediate: 8192, block_size: 16 },
    Comparison { heads: Heads { queries: 7, kv: 1, size: 128 }, hidden: 3584, intermediate: 18944, block_size: 32 },
    Comparison { heads: Heads { queries: 3, kv: 3, size: 128 }, hidden: 577, intermediate: 1528, block_size: 7 },
];

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuCheck {
    pub subject: String,
    pub case: String,
    pub outcome: String,
    pub passed: bool,
}

/// Needs no files.
pub fn gpu_selftest(gpu: &Gpu) -> Result<Vec<GpuCheck>> {
    let mut checks = Vec::new();
    for (&kernel, shape) in Kernel::ALL.iter().flat_map(|kernel| SHAPES.iter().map(move |shape| (kernel, shape))) {
        let (verdict, Heads { queries, kv, size }) = (shape.run(gpu, kernel)?, shape.heads);
        checks.push(GpuCheck {
            subject: kernel.to_string(),
            case: format!("{queries}/{kv} heads of {size}, blocks of {}", shape.block_size),
            outcome: verdict.to_string(),
            passed: matches!(verdict, Verdict::Agrees(_)),
        });
    }

    let config = small_model()?;
    let (expected, pool_bytes) = (reference(&config)?, Some((TOKENS * config.kv_bytes_per_token()) as u64));
    for (fuses, case) in [(false, "portable, against the CPU"), (true, "fused, against the CPU")] {
        let options = GpuOptions { block_size: BLOCK_SIZE, pool_bytes, adapter_bytes: 0, fuses };
        let backend =
            &mut OnGpu::load(Weights { architecture: &config.architecture, source: &Generated }, gpu, &options)?;
        let mut got = logits(backend, 0, TOKENS - 2, DECODED - 2)?;
        for position in TOKENS - 2..TOKENS {
            got.extend(logits(backend, position, position + 1, 1)?);
        }
        let error = distance(&got, &expected);
        let outcome = format!("is off by {error:.4}, and {TOLERANCE} is allowed");
        checks.push(GpuCheck { subject: "model".into(), case: case.into(), outcome, passed: error <= TOLERANCE });
    }
    Ok(checks)
}
