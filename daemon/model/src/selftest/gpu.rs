//! Proves the GPU at hand: each fused kernel on several shapes, and then a whole model against the CPU.

use std::any::Any;
use std::sync::Arc;

use kvlodge_backend::{Adapter, Backend, Run};
use kvlodge_cuda::{Comparison, Gpu, Heads, Kernel, Verdict};

use super::{BLOCK_SIZE, DECODED, Generated, TOKENS, TOLERANCE, distance, load, logits, run, small_model};
use crate::architecture::{Architecture, Projection};
use crate::error::Result;
use crate::gpu::{AdapterRoom, GpuAdapter, OnGpu};
use crate::options::{GpuOptions, Kernels, Quantization};
use crate::peft::{Target, Update};
use crate::portable::PortableAdapter;
use crate::tensors::Source;
use crate::weights::Weights;

const ADAPTER_BYTES: u64 = 1 << 20;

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
    let (architecture, pool_bytes) = (&config.architecture, Some((TOKENS * config.kv_bytes_per_token()) as u64));
    let updates = updates(architecture)?;
    let on_cpu = &mut *load(&config, Kernels::Portable, Quantization::None, 1)?;
    let expected = answer(on_cpu, PortableAdapter::new(architecture, &updates)?)?;
    for (fuses, case) in [(false, "portable, against the CPU"), (true, "fused, against the CPU")] {
        let options = GpuOptions { block_size: BLOCK_SIZE, pool_bytes, adapter_bytes: ADAPTER_BYTES, fuses };
        let backend = &mut OnGpu::load(Weights { architecture, source: &Generated }, gpu, &options)?;
        let got = answer(backend, GpuAdapter::new(architecture, &AdapterRoom::new(gpu, ADAPTER_BYTES), &updates)?)?;
        let error = distance(&got, &expected);
        let outcome = format!("is off by {error:.4}, and {TOLERANCE} is allowed");
        checks.push(GpuCheck { subject: "model".into(), case: case.into(), outcome, passed: error <= TOLERANCE });
    }
    Ok(checks)
}

fn updates(architecture: &Architecture) -> Result<Vec<Update>> {
    let update = |projection| {
        let ([outputs, inputs], rank) = (architecture.shape(projection), 5);
        let (down, up) = (Generated.whole("down", &[rank, inputs])?, Generated.whole("up", &[outputs, rank])?);
        Ok(Update { target: Target { layer: 1, projection, rank, scale: 1.0 }, down, up })
    };
    Projection::ALL.into_iter().map(update).collect()
}

/// A prompt whose second half has an adapter. Its blocks then leave, come back in other places, and are continued.
fn answer(backend: &mut dyn Backend, adapter: impl Any + Send + Sync) -> Result<Vec<f32>> {
    let adapter = Some(Arc::new(Adapter { digest: [0; 32], invocation: None, weights: Box::new(adapter) }));
    let adapted = |run| Run { adapter: adapter.clone(), adapter_from: TOKENS / 2, ..run };
    let prompt = run(0, TOKENS - DECODED / 2, DECODED / 2);
    let mut all = logits(backend, adapted(prompt.clone()))?;
    let moved: Vec<_> = prompt.blocks.iter().rev().copied().collect();
    for (bytes, &block) in backend.export_all(&prompt.blocks)?.iter().zip(&moved) {
        backend.import(block, bytes)?;
    }
    for position in prompt.tokens.len()..TOKENS {
        all.extend(logits(backend, adapted(Run { blocks: moved.clone(), ..run(position, position + 1, 1) }))?);
    }
    Ok(all)
}
