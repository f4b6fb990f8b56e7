//! What a model folder says about itself, read without its weights.

use std::path::Path;
use std::sync::Arc;

use kvlodge_backend::{Digest, Token};
use kvlodge_checkpoint::{ConfigJson, INDEX_FILE, SINGLE_FILE, Scheme};
use kvlodge_kernels::KvDtype;
use serde_json::json;

use crate::decoder::Decoder;
use crate::error::Result;
use crate::families;
use crate::layout::Layout;

const CONFIG_FILE: &str = "config.json";
const GENERATION_FILE: &str = "generation_config.json";

/// The files of a repository's listing that [`Config::read`] and [`crate::load`] need.
pub fn model_files(listing: &[String]) -> Vec<String> {
    let single = listing.iter().any(|name| name == SINGLE_FILE);
    let shard = |name: &str| name.starts_with("model") && name.ends_with(".safetensors") && !name.contains('/');
    let needed = |name: &str| match name {
        CONFIG_FILE | GENERATION_FILE | SINGLE_FILE => true,
        _ => !single && (name == INDEX_FILE || shard(name)),
    };
    listing.iter().filter(|name| needed(name)).cloned().collect()
}

/// What the model's makers advise for a request that does not choose.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<usize>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) decoder: Arc<Decoder>,
    pub(crate) digest: Digest,
    /// Layers with a shorter window are kept apart in the pool.
    windows_below: usize,
    model_type: String,
    scheme: Option<Scheme>,
    has_unloaded_tower: bool,
    end_tokens: Vec<Token>,
    sampling: SamplingDefaults,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let model = ConfigJson::read(&folder.join(CONFIG_FILE))?;
        let generation = folder.join(GENERATION_FILE);
        let generation = if generation.exists() { ConfigJson::read(&generation)? } else { ConfigJson::default() };
        Self::parse(&model, &generation)
    }

    pub(crate) fn parse(model: &ConfigJson, generation: &ConfigJson) -> Result<Self> {
        let decoder = Arc::new(families::describe(model)?);
        let mut ends = end_tokens(generation)?;
        for fallback in [model, &model.section_or_empty("text_config")?] {
            if ends.is_empty() {
                ends = end_tokens(fallback)?;
            }
        }
        let digest = blake3::hash(json!(model.values).to_string().as_bytes()).into();
        let model_type: String = model.require("model_type")?;
        let has_tower = model.section("vision_config")?.or(model.section("audio_config")?).is_some();
        let config = Self {
            decoder,
            windows_below: 0,
            has_unloaded_tower: has_tower && model_type != "idefics3",
            model_type,
            scheme: Scheme::read(model)?,
            digest,
            end_tokens: ends,
            sampling: sampling(generation)?,
        };
        Ok(config.for_context(config.max_context()))
    }

    /// The model as it runs sequences of at most so many tokens. Only LongRoPE depends on that: transformers changes its
    /// factors when a sequence grows long, which would make every cached prefix wrong, so here they are chosen once.
    #[must_use]
    pub fn for_context(&self, tokens: usize) -> Self {
        let (mut decoder, mut digest) = (Decoder::clone(&self.decoder), self.digest);
        for rotary in &mut decoder.rotaries {
            if let Some(short) = rotary.short.take_if(|short| tokens <= short.tokens) {
                rotary.frequencies = short.frequencies;
                digest = blake3::keyed_hash(&digest, b"short context").into();
            }
        }
        Self { decoder: Arc::new(decoder), digest, ..self.clone() }
    }

    /// The model with its windows that are shorter than `context` in blocks of their own, which runs must then name.
    #[must_use]
    pub fn with_windows_apart(&self, context: usize) -> Self {
        Self { windows_below: context, ..self.clone() }
    }

    /// Of a pool with so many tokens in a block.
    pub fn layout(&self, block_size: usize, dtype: KvDtype) -> Layout {
        Layout::new(&self.decoder, block_size, dtype, self.windows_below)
    }

    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// How the checkpoint itself is quantized, if it is.
    pub fn scheme(&self) -> Option<&Scheme> {
        self.scheme.as_ref()
    }

    /// Whether the checkpoint has a vision or audio tower that kvlodge does not implement.
    pub fn has_unloaded_tower(&self) -> bool {
        self.has_unloaded_tower
    }

    /// The values in the decoder's matrices.
    pub fn parameters(&self) -> u64 {
        self.decoder.parameters()
    }

    pub fn max_context(&self) -> usize {
        self.decoder.max_context
    }

    pub fn vocabulary(&self) -> usize {
        self.decoder.vocabulary
    }

    pub fn hidden_size(&self) -> usize {
        self.decoder.hidden
    }

    /// In all layers, with or without a window.
    pub fn kv_bytes_per_token(&self, dtype: KvDtype) -> usize {
        self.decoder.kv_bytes_per_token(dtype)
    }

    pub fn end_tokens(&self) -> &[Token] {
        &self.end_tokens
    }

    pub fn sampling(&self) -> &SamplingDefaults {
        &self.sampling
    }
}

fn end_tokens(settings: &ConfigJson) -> kvlodge_checkpoint::Result<Vec<Token>> {
    const KEY: &str = "eos_token_id";
    if settings.values.get(KEY).is_some_and(|value| value.is_array()) {
        return settings.require(KEY);
    }
    Ok(settings.get(KEY)?.into_iter().collect())
}

fn sampling(settings: &ConfigJson) -> Result<SamplingDefaults> {
    for key in ["num_beams", "num_beam_groups", "typical_p", "encoder_repetition_penalty", "guidance_scale"] {
        settings.allow_only(key, &[json!(1)])?;
    }
    for key in ["no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "min_length", "min_new_tokens"]
    {
        settings.allow_only(key, &[json!(0)])?;
    }
    for key in [
        "bad_words_ids",
        "begin_suppress_tokens",
        "dola_layers",
        "exponential_decay_length_penalty",
        "force_words_ids",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "sequence_bias",
        "stop_strings",
        "suppress_tokens",
        "top_h",
        "watermarking_config",
    ] {
        settings.allow_only(key, &[json!([])])?;
    }
    let within = |key: &str, least: f32, most: f32| match settings.get::<f32>(key)? {
        Some(value) if !(least..=most).contains(&value) => Err(settings.error(key, "is out of range")),
        value => Ok(value),
    };
    Ok(SamplingDefaults {
        temperature: within("temperature", 0.0, f32::MAX)?,
        top_p: within("top_p", 0.0, 1.0)?,
        // Both 0 and -1 are written for "keep all".
        top_k: settings.get::<i64>("top_k")?.map(|count| count.max(0) as usize),
        min_p: within("min_p", 0.0, 1.0)?,
        repetition_penalty: within("repetition_penalty", f32::MIN_POSITIVE, f32::MAX)?,
    })
}
