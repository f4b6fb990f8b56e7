//! The part of a daemon that is fixed for its life: weights, tokenizer, pool and engine.

use std::fs::ReadDir;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use indicatif::BinaryBytes;
use kvlodge_backend::Digest;
use kvlodge_crds::settings::{self, Settings};
use kvlodge_cuda::{Kernel, Verdict};
use kvlodge_engine::{Engine, Sampling};
use kvlodge_model::{AdapterLoader, Config};
use kvlodge_spill::Spill;
use kvlodge_text::Processor;

use super::hardware::{Hardware, quantization};
use crate::hub;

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
    /// Of a GPU's fused kernels.
    pub verdicts: Vec<(Kernel, Verdict)>,
    pub loaded: SystemTime,
}

impl Model {
    pub async fn fetch(settings: &Settings) -> Result<PathBuf> {
        hub::folder(&settings.model.source, settings.hub_token.as_ref(), needed_files).await
    }

    pub fn load(folder: &Path, settings: &settings::Model, hardware: &Hardware) -> Result<Self> {
        let started = Instant::now();
        let config = Config::read(folder)?;
        let (block_size, own_context) = (settings.block_size, config.max_context());
        let context = settings.max_context.unwrap_or(own_context);
        ensure!(context <= own_context, "spec.maxContext is {context}, above the model's own {own_context} tokens");

        let block_bytes = (config.kv_bytes_per_token() * block_size) as u64;
        let (weights, processor) = hardware.load(folder, &config, settings, weight_bytes(folder)?)?;
        let blocks = weights.backend.shape().blocks;
        let (max_context, step_tokens) = (context.min(blocks * block_size), hardware.step_tokens());
        let engine = kvlodge_engine::Config { max_context, step_tokens, pressure_window: settings.pressure_window };
        tracing::info!(
            model = settings.name,
            kernels = hardware.kernels(),
            quantization = %quantization(settings),
            threads = if let Hardware::Cpu { threads, .. } = hardware { Some(*threads) } else { None },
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
            verdicts: weights.verdicts,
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

/// As a hub lists a repository, down to the subfolders that hold templates.
fn listing(folder: &Path) -> Result<Vec<String>> {
    let names = |entries: ReadDir| entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let top: Vec<_> = names(folder.read_dir().with_context(|| folder.display().to_string())?).collect();
    let below = top.iter().flat_map(|parent| {
        folder.join(parent).read_dir().into_iter().flat_map(names).map(move |name| format!("{parent}/{name}"))
    });
    Ok(below.chain(top.clone()).collect())
}

/// Picks the files that a loaded model is made from.
fn needed_files(listing: &[String]) -> Vec<String> {
    let model = kvlodge_model::model_files(listing);
    let text = kvlodge_text::processor_files(listing);
    let vision = kvlodge_vision::vision_files(listing);
    [model, text, vision].concat()
}

fn weight_bytes(folder: &Path) -> Result<u64> {
    let files = kvlodge_model::model_files(&listing(folder)?);
    Ok(files.iter().filter_map(|file| Some(folder.join(file).metadata().ok()?.len())).sum())
}

/// Of the weights, and of the files that decide how a request is rendered and sampled.
fn revision(folder: &Path, weights: &Digest) -> Result<Digest> {
    let mut files = needed_files(&listing(folder)?);
    files.sort();
    let mut hasher = blake3::Hasher::new_keyed(weights);
    for file in files.iter().filter(|file| !file.ends_with(".safetensors")) {
        hasher.update(blake3::hash(&std::fs::read(folder.join(file)).with_context(|| file.clone())?).as_bytes());
    }
    Ok(hasher.finalize().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_revision_covers_a_template_in_a_subfolder() {
        let folder = tempfile::tempdir().unwrap();
        let template = folder.path().join("additional_chat_templates/tool_use.jinja");
        std::fs::create_dir(template.parent().unwrap()).unwrap();
        let [one, other] = ["one", "other"].map(|text| {
            std::fs::write(&template, text).unwrap();
            revision(folder.path(), &[0; 32]).unwrap()
        });
        assert_ne!(one, other);
    }
}
