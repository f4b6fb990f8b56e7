//! What a model runs on, and how large its pool can be there.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::BinaryBytes;
use kvlodge_backend::ImageOpener;
use kvlodge_crds::settings::{self, DEFAULT_POOL_BYTES, Device};
use kvlodge_cuda::{Gpu, Verdict};
use kvlodge_model::{Config, GPU_STEP_TOKENS, GpuOptions, Kernels, Options, Quantization};
use kvlodge_text::Processor;
use kvlodge_vision::{Compute, Vision};

use crate::host;

/// Large enough for efficient matrix products, and small enough that a step delays a newcomer little.
const CPU_STEP_TOKENS: usize = 512;
const PAGE_TOKENS: usize = 16;
/// What a daemon needs besides its weights and pool, with room for requests in progress.
const WORKING_BYTES: u64 = 512 << 20;
const DEFAULT_ADAPTER_BYTES: u64 = 1 << 30;

pub enum Hardware {
    Cpu { kernels: Kernels, threads: usize },
    Gpu { gpu: Gpu, fuses: bool },
}

impl Hardware {
    /// Comes before any download, so that a pod without its GPU fails at once.
    pub fn open(model: &settings::Model, threads: usize) -> Result<Self> {
        if model.device == Device::Cpu {
            return Ok(Self::Cpu { kernels: Kernels::chosen()?, threads });
        }
        ensure!(model.quantization == settings::Quantization::None, "spec.quantization: int8 cannot be used on cuda");
        let gpu = Gpu::open().map_err(|error| anyhow!("spec.device: {error}"))?;
        Ok(Self::Gpu { gpu, fuses: GpuOptions::fusing_is_chosen()? })
    }

    pub fn step_tokens(&self) -> usize {
        match self {
            Self::Cpu { .. } => CPU_STEP_TOKENS,
            Self::Gpu { .. } => GPU_STEP_TOKENS,
        }
    }

    /// The name of the code that does the arithmetic.
    pub fn kernels(&self) -> String {
        match self {
            Self::Cpu { kernels, .. } => kernels.to_string(),
            Self::Gpu { gpu, fuses } => {
                format!("{} on {}", if *fuses { "fused" } else { "portable" }, gpu.facts().name)
            }
        }
    }

    /// `weight_bytes` is the size of the files, which loaded weights do not exceed.
    pub fn load(
        &self,
        folder: &Path,
        config: &Config,
        settings: &settings::Model,
        weight_bytes: u64,
    ) -> Result<(kvlodge_model::Model, Processor)> {
        let block_size = settings.block_size;
        match *self {
            Self::Cpu { kernels, threads } => {
                let pool = pool_bytes(settings.pool_bytes, weight_bytes, host::memory_limit())?;
                // The kernels set memory aside in pages.
                let blocks = pool as usize / config.kv_bytes_per_token() / PAGE_TOKENS * PAGE_TOKENS / block_size;
                let block_bytes = config.kv_bytes_per_token() * block_size;
                ensure!(blocks > 0, "spec.kvCache.memory is {pool} bytes, less than one block of {block_bytes}");
                let options = Options { blocks, block_size, threads, quantization: quantization(settings), kernels };
                let compute = Compute { set: kernels.set(), threads };
                std::thread::scope(|scope| {
                    let processor = scope.spawn(|| load_processor(folder, config, Vision::load(folder, compute)?));
                    let weights = kvlodge_model::load(folder, config, &options)?;
                    Ok((weights, processor.join().ok().context("the tokenizer's loader panicked")??))
                })
            }
            Self::Gpu { ref gpu, fuses } => {
                // A vision tower comes first, so that the pool is sized from what it leaves.
                let vision = Vision::load_on(folder, &gpu.separate_device()?)?;
                let processor = load_processor(folder, config, vision)?;
                let adapter_bytes = settings.adapter_bytes.unwrap_or(DEFAULT_ADAPTER_BYTES);
                let options = GpuOptions { block_size, pool_bytes: settings.pool_bytes, adapter_bytes, fuses };
                let weights = kvlodge_model::load_on_gpu(folder, config, gpu, &options)?;
                weights.verdicts.iter().for_each(|(kernel, verdict)| log(&kernel.to_string(), verdict));
                Ok((weights, processor))
            }
        }
    }
}

fn load_processor(folder: &Path, config: &Config, vision: Option<Vision>) -> Result<Processor> {
    let image_opener = vision.map(|vision| Box::new(vision) as Box<dyn ImageOpener>);
    Ok(Processor::load(folder, config.end_tokens(), image_opener)?)
}

fn log(kernel: &str, verdict: &Verdict) {
    if verdict.is_fault() {
        tracing::error!(kernel, %verdict, "A FUSED KERNEL IS WRONG ON THIS GPU: the slower portable path replaces it");
    } else if *verdict == Verdict::Unsuited {
        tracing::warn!(kernel, "no fused kernel suits this model's shape: the slower portable path is used");
    }
}

pub fn quantization(settings: &settings::Model) -> Quantization {
    match settings.quantization {
        settings::Quantization::None => Quantization::None,
        settings::Quantization::Int8 => Quantization::Int8,
    }
}

fn pool_bytes(asked: Option<u64>, weights: u64, limit: Option<u64>) -> Result<u64> {
    let Some(limit) = limit else { return Ok(asked.unwrap_or(DEFAULT_POOL_BYTES)) };
    let room = limit.saturating_sub(weights + WORKING_BYTES);
    let pool = asked.unwrap_or(room.min(DEFAULT_POOL_BYTES));
    let sizes = format!(
        "the container's memory limit of {} leaves {} beside {} of weights and {} of working memory",
        BinaryBytes(limit),
        BinaryBytes(room),
        BinaryBytes(weights),
        BinaryBytes(WORKING_BYTES)
    );
    ensure!(0 < pool && pool < limit, "the pool does not fit: {sizes}");
    if pool > room {
        tracing::warn!("a pool of {} may not fit: {sizes}", BinaryBytes(pool));
    }
    Ok(pool)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GI: u64 = 1 << 30;

    #[test]
    fn the_default_pool_shrinks_to_the_container_and_a_stated_one_does_not() {
        assert_eq!(pool_bytes(None, GI, None).unwrap(), GI);
        assert_eq!(pool_bytes(None, GI, Some(8 * GI)).unwrap(), GI);
        assert_eq!(pool_bytes(None, GI, Some(2 * GI)).unwrap(), GI / 2);
        assert_eq!(pool_bytes(Some(GI), GI, Some(2 * GI)).unwrap(), GI);
        for asked in [None, Some(2 * GI)] {
            assert!(pool_bytes(asked, GI, Some(GI)).unwrap_err().to_string().starts_with("the pool does not fit"));
        }
    }
}
