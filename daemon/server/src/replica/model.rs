//! The part of a daemon that is fixed for its life: weights, tokenizer, pool and engine.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use indicatif::BinaryBytes;
use kvlodge_backend::Digest;
use kvlodge_crds::settings::{self, DEFAULT_POOL_BYTES, Device, Settings};
use kvlodge_engine::{Engine, Sampling};
use kvlodge_model::{AdapterLoader, Config, Kernels, Options, Quantization};
use kvlodge_spill::Spill;
use kvlodge_text::{Compute, Processor};

use crate::{host, hub};

/// Large enough for efficient matrix products, and small enough that a step delays a newcomer little.
const STEP_TOKENS: usize = 512;
const PAGE_TOKENS: usize = 16;
/// What a daemon needs besides its weights and pool, with room for requests in progress.
const WORKING_BYTES: u64 = 512 << 20;

pub struct Model {
    pub settings: settings::Model,
    pub engine: Engine,
    pub spill: Option<Arc<Spill>>,
    pub revision: Digest,
    /// Of all that decides the bits of a block.
    pub numerics: Digest,
    pub processor: Processor,
    pub adapter_loader: AdapterLoader,
    /// For what a request leaves open.
    pub sampling: Sampling,
    pub max_context: usize,
    pub blocks: usize,
    pub block_bytes: u64,
    pub loaded: SystemTime,
}

pub fn refuse_unsupported(model: &settings::Model) -> Result<()> {
    ensure!(model.device == Device::Cpu, "spec.device: cuda is not supported: this build runs on the CPU only");
    Ok(())
}

impl Model {
    pub async fn fetch(settings: &Settings) -> Result<PathBuf> {
        let select =
            |listing: &[String]| [kvlodge_model::model_files(listing), kvlodge_text::processor_files(listing)].concat();
        hub::folder(&settings.model.source, settings.hub_token.as_ref(), select).await
    }

    pub fn load(folder: &Path, settings: &settings::Model, threads: usize) -> Result<Self> {
        let started = Instant::now();
        let config = Config::read(folder)?;
        let (block_size, own_context) = (settings.block_size, config.max_context());
        let context = settings.max_context.unwrap_or(own_context);
        ensure!(context <= own_context, "spec.maxContext is {context}, above the model's own {own_context} tokens");

        let block_bytes = (config.kv_bytes_per_token() * block_size) as u64;
        let pool = pool_bytes(settings.pool_bytes, weight_bytes(folder)?, host::memory_limit())?;
        // The kernels set memory aside in pages.
        let blocks = pool as usize / config.kv_bytes_per_token() / PAGE_TOKENS * PAGE_TOKENS / block_size;
        ensure!(blocks > 0, "spec.kvCache.memory is {pool} bytes, less than one block of {block_bytes}");
        let max_context = context.min(blocks * block_size);

        let quantization = match settings.quantization {
            settings::Quantization::None => Quantization::None,
            settings::Quantization::Int8 => Quantization::Int8,
        };
        let options = Options { blocks, block_size, threads, quantization, kernels: Kernels::chosen()? };
        let compute = Compute { set: options.kernels.set(), threads };
        let (weights, processor) = std::thread::scope(|scope| {
            let processor = scope.spawn(|| Processor::load(folder, config.end_tokens(), compute));
            (kvlodge_model::load(folder, &config, &options), processor.join())
        });
        let (weights, processor) = (weights?, processor.ok().context("the tokenizer's loader panicked")??);
        let engine =
            kvlodge_engine::Config { max_context, step_tokens: STEP_TOKENS, pressure_window: settings.pressure_window };
        tracing::info!(
            model = settings.name,
            kernels = %options.kernels,
            %quantization,
            threads,
            pool = %BinaryBytes(blocks as u64 * block_bytes),
            pool_tokens = blocks * block_size,
            max_context,
            milliseconds = started.elapsed().as_millis() as u64,
            "loaded"
        );
        let (engine, numerics) = (Engine::start(weights.backend, engine)?, weights.numerics);
        let spill = settings.spill.as_ref().map(|settings::Spill { path, bytes }| {
            let (bytes, block_bytes) = (*bytes, block_bytes as usize);
            let config = kvlodge_spill::Config { volume: path, bytes, numerics, block_bytes, pool_blocks: blocks };
            Spill::open(&config).map(Arc::new).with_context(|| format!("spec.kvCache.spill: {}", path.display()))
        });
        let spill = spill.transpose()?.inspect(|spill| engine.spill_to(spill.clone()));
        Ok(Self {
            settings: settings.clone(),
            engine,
            spill,
            revision: revision(folder, &weights.digest)?,
            numerics,
            processor,
            adapter_loader: weights.adapters,
            sampling: sampling(&config),
            max_context,
            blocks,
            block_bytes,
            loaded: SystemTime::now(),
        })
    }

    pub fn bytes(&self, blocks: usize) -> u64 {
        blocks as u64 * self.block_bytes
    }
}

fn sampling(config: &Config) -> Sampling {
    let (advised, plain) = (config.sampling(), Sampling::default());
    Sampling {
        temperature: advised.temperature.unwrap_or(plain.temperature),
        top_p: advised.top_p.unwrap_or(plain.top_p),
        top_k: advised.top_k.unwrap_or(plain.top_k),
        min_p: advised.min_p.unwrap_or(plain.min_p),
        repetition_penalty: advised.repetition_penalty.unwrap_or(plain.repetition_penalty),
        ..plain
    }
}

fn listing(folder: &Path) -> Result<Vec<String>> {
    let entries = std::fs::read_dir(folder).with_context(|| folder.display().to_string())?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect())
}

/// The size of the files, which loaded weights do not exceed.
fn weight_bytes(folder: &Path) -> Result<u64> {
    let files = kvlodge_model::model_files(&listing(folder)?);
    Ok(files.iter().filter_map(|file| Some(folder.join(file).metadata().ok()?.len())).sum())
}

/// Of the weights, and of the files that decide how a request is rendered and sampled.
fn revision(folder: &Path, weights: &Digest) -> Result<Digest> {
    let listing = listing(folder)?;
    let mut files = [kvlodge_model::model_files(&listing), kvlodge_text::processor_files(&listing)].concat();
    files.sort();
    let mut hasher = blake3::Hasher::new_keyed(weights);
    for file in files.iter().filter(|file| !file.ends_with(".safetensors")) {
        hasher.update(blake3::hash(&std::fs::read(folder.join(file)).with_context(|| file.clone())?).as_bytes());
    }
    Ok(hasher.finalize().into())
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
