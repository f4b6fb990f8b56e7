//! The keys, and the names of tensors, that most families in transformers have in common.

use std::ops::Range;

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::rotary;
use crate::decoder::{
    Attention, Decoder, Experts, ExpertsId, FeedForward, Heads, Layer, Linear, LinearId, Mixer, Mlp, Norm, NormId,
    RotaryId,
};

/// Far above any published model, and low enough that a wrong file cannot exhaust memory before it is found out.
const MOST_LAYERS: usize = 4096;

/// What transformers gives a family's keys when they are left out.
pub(super) struct Defaults {
    pub vocabulary: usize,
    pub intermediate: usize,
    pub max_context: usize,
    /// With none, as many as there are query heads.
    pub kv_heads: Option<usize>,
    /// With none, the query heads divide the hidden size.
    pub head_size: Option<usize>,
}

pub(super) struct Builder {
    /// A family sets here what is not a part of a layer.
    pub decoder: Decoder,
    pub intermediate: usize,
    /// For the layers that are pushed from here on.
    pub residual_scale: f32,
    prefix: &'static str,
    layers: usize,
    epsilon: f32,
}

impl Builder {
    /// `prefix` starts the names of the decoder's tensors.
    pub fn new(config: &ConfigJson, prefix: &'static str, defaults: &Defaults) -> Result<Self> {
        config.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
        let hidden = config.count("hidden_size", Some(4096))?;
        let heads = heads(config, hidden, defaults)?;
        let vocabulary = config.count("vocab_size", Some(defaults.vocabulary))?;
        let epsilon = config.positive("rms_norm_eps", Some(1e-6))?;
        let decoder = Decoder {
            vocabulary,
            max_context: config.count("max_position_embeddings", Some(defaults.max_context))?,
            hidden,
            heads,
            embedding: Linear::new(hidden, [(format!("{prefix}.embed_tokens"), vocabulary)]),
            embedding_scale: 1.0,
            layers: Vec::new(),
            final_norm: NormId(0),
            head: Linear::new(hidden, [("lm_head".to_owned(), vocabulary)]),
            is_tied: config.flag("tie_word_embeddings")?,
            logit_scale: 1.0,
            norms: vec![Norm { module: format!("{prefix}.norm"), width: hidden, epsilon }],
            rotaries: vec![rotary::parse(config, heads.size)?],
            linears: Vec::new(),
            experts: Vec::new(),
        };
        Ok(Self {
            decoder,
            intermediate: config.count("intermediate_size", Some(defaults.intermediate))?,
            residual_scale: 1.0,
            prefix,
            layers: config.count_up_to("num_hidden_layers", Some(32), MOST_LAYERS)?,
            epsilon,
        })
    }

    pub fn layers(&self) -> Range<usize> {
        0..self.layers
    }

    /// A product in the layer that is being built, of modules with these names and outputs.
    pub fn linear<const N: usize>(&self, inputs: usize, modules: [(&str, usize); N]) -> Linear {
        Linear::new(inputs, modules.map(|(module, outputs)| (self.name(module), outputs)))
    }

    pub fn add_linear(&mut self, linear: Linear) -> LinearId {
        self.decoder.linears.push(linear);
        LinearId(self.decoder.linears.len() - 1)
    }

    pub fn add_experts(&mut self, experts: Experts) -> ExpertsId {
        self.decoder.experts.push(experts);
        ExpertsId(self.decoder.experts.len() - 1)
    }

    pub fn add_norm(&mut self, module: &str, width: usize) -> NormId {
        self.decoder.norms.push(Norm { module: self.name(module), width, epsilon: self.epsilon });
        NormId(self.decoder.norms.len() - 1)
    }

    /// Llama's, over all earlier positions.
    pub fn add_attention(&mut self, has_qkv_bias: bool, has_output_bias: bool) -> Attention {
        let Decoder { hidden, heads, .. } = self.decoder;
        let (queries, keys) = (heads.queries * heads.size, heads.kv * heads.size);
        let qkv = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        Attention {
            qkv: self.add_linear(self.linear(hidden, qkv).with_bias(has_qkv_bias)),
            head_norms: None,
            rotary: RotaryId(0),
            score_divisor: (heads.size as f64).sqrt(),
            window: usize::MAX,
            output: self.add_linear(self.linear(queries, [("self_attn.o_proj", hidden)]).with_bias(has_output_bias)),
        }
    }

    /// Llama's.
    pub fn add_mlp(&mut self, has_bias: bool) -> Mlp {
        let (hidden, intermediate) = (self.decoder.hidden, self.intermediate);
        let gate_up = self.linear(hidden, [("mlp.gate_proj", intermediate), ("mlp.up_proj", intermediate)]).gated();
        let down = self.linear(intermediate, [("mlp.down_proj", hidden)]);
        Mlp { gate_up: self.add_linear(gate_up.with_bias(has_bias)), down: self.add_linear(down.with_bias(has_bias)) }
    }

    /// Ends the layer that is being built, with Llama's two norms.
    pub fn push_layer(&mut self, mixer: Mixer, feed_forward: FeedForward) {
        let mixer_norm = self.add_norm("input_layernorm", self.decoder.hidden);
        let feed_forward_norm = self.add_norm("post_attention_layernorm", self.decoder.hidden);
        let residual_scale = self.residual_scale;
        self.decoder.layers.push(Layer { mixer_norm, mixer, feed_forward_norm, feed_forward, residual_scale });
    }

    fn name(&self, module: &str) -> String {
        format!("{}.layers.{}.{module}", self.prefix, self.decoder.layers.len())
    }
}

fn heads(config: &ConfigJson, hidden: usize, defaults: &Defaults) -> Result<Heads> {
    const KV_KEY: &str = "num_key_value_heads";
    let queries = config.count("num_attention_heads", Some(32))?;
    let usual_kv = defaults.kv_heads.filter(|_| !config.is_null(KV_KEY)).unwrap_or(queries);
    let kv = config.count(KV_KEY, Some(usual_kv))?;
    if !queries.is_multiple_of(kv) {
        return Err(config.error(KV_KEY, "must divide `num_attention_heads`"));
    }
    let size = config.count_up_to("head_dim", Some(defaults.head_size.unwrap_or(hidden / queries)), 1 << 16)?;
    if !size.is_multiple_of(2) {
        return Err(config.error("head_dim", "must be even"));
    }
    Ok(Heads { queries, kv, size })
}

/// `sliding_window`, for which null differs from absent: it turns the window off.
pub(super) fn sliding_window(config: &ConfigJson) -> Result<Option<usize>> {
    if config.is_null("sliding_window") {
        return Ok(None);
    }
    config.count("sliding_window", Some(4096)).map(Some)
}

/// `layer_types`, if it is there. Each must be one of `supported`.
pub(super) fn layer_types(config: &ConfigJson, layers: usize, supported: &[&str]) -> Result<Option<Vec<String>>> {
    let Some(types) = config.get::<Vec<String>>("layer_types")? else { return Ok(None) };
    if types.len() != layers {
        return Err(config.error("layer_types", "must have one entry for each layer"));
    }
    if let Some(other) = types.iter().find(|name| !supported.contains(&name.as_str())) {
        return Err(config.error("layer_types", &format!("has {other:?}, which is not supported")));
    }
    Ok(Some(types))
}
