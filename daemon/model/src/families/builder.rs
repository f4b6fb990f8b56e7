//! The keys, and the names of tensors, that most families in transformers have in common.
//!
//! A key that is left out has Llama's default here. A family gives its own with `ConfigJson::with_defaults`.

use std::ops::Range;

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::rotary::Rope;
use crate::decoder::{
    Activation, Attention, Decoder, Experts, ExpertsId, ExpertsLayout, FeedForward, Heads, Layer, Linear, LinearId,
    Mixer, Mlp, Norm, NormId, Norms, Pool, PoolId, Projected, RotaryId, Rule, Scores, Vector, VectorId,
};

/// Far above any published model, and low enough that a wrong file cannot exhaust memory before it is found out.
const MOST_LAYERS: usize = 4096;
pub(super) const MOST_EXPERTS: usize = 1 << 16;
pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";
/// The gate, up and down projections of an MLP.
pub(super) const MLP_MODULES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

pub(super) struct Builder {
    /// A family sets here what is not a part of a layer.
    pub decoder: Decoder,
    pub intermediate: usize,
    /// These three are for the layers that are pushed from here on.
    pub heads: Heads,
    pub residual_scale: f32,
    /// Those that give queries, keys, values and the output.
    pub attention_modules: [&'static str; 4],
    prefix: &'static str,
    layers: usize,
    epsilon: f32,
}

impl Builder {
    /// With SiLU, and one rotary embedding for all of every head. `prefix` starts the names of the decoder's tensors.
    pub fn new(config: &ConfigJson, prefix: &'static str) -> Result<Self> {
        Rope::of_all_layers(config)?.refuse_partial()?;
        Self::with_partial_rotation(config, prefix)
    }

    pub fn with_partial_rotation(config: &ConfigJson, prefix: &'static str) -> Result<Self> {
        config.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
        config.allow_only("per_layer_config", &[json!({})])?;
        let (mut builder, rope) = (Self::without_rotary(config, prefix)?, Rope::of_all_layers(config)?);
        builder.decoder.rotaries.push(rope.rotary(builder.heads.size)?);
        builder.decoder.max_context = builder.decoder.max_context.max(rope.stretched_context()?);
        Ok(builder)
    }

    pub fn without_rotary(config: &ConfigJson, prefix: &'static str) -> Result<Self> {
        config.allow_only("is_causal", &[json!(true)])?;
        let hidden = config.count("hidden_size", Some(4096))?;
        let vocabulary = config.count("vocab_size", Some(32_000))?;
        let epsilon = config.positive("rms_norm_eps", Some(1e-6))?;
        let decoder = Decoder {
            vocabulary,
            max_context: config.count("max_position_embeddings", Some(2048))?,
            hidden,
            activation: Activation::Silu,
            embedding: Linear::new(hidden, [(format!("{prefix}.embed_tokens"), vocabulary)]),
            embedding_scale: 1.0,
            layer_inputs: None,
            layers: Vec::new(),
            final_norm: NormId(0),
            head: Linear::new(hidden, [("lm_head".to_owned(), vocabulary)]),
            is_tied: config.flag("tie_word_embeddings")?,
            logit_scale: 1.0,
            logit_cap: None,
            aliases: &[],
            pools: Vec::new(),
            norms: vec![Norm::new(Some(format!("{prefix}.norm.weight")), hidden, epsilon)],
            vectors: Vec::new(),
            rotaries: Vec::new(),
            linears: Vec::new(),
            experts: Vec::new(),
        };
        let queries = config.count("num_attention_heads", Some(32))?;
        Ok(Self {
            decoder,
            intermediate: config.count("intermediate_size", Some(11_008))?,
            heads: heads(config, Heads { queries, kv: queries, size: hidden / queries })?,
            residual_scale: 1.0,
            attention_modules: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"],
            prefix,
            layers: config.count_up_to("num_hidden_layers", Some(32), MOST_LAYERS)?,
            epsilon,
        })
    }

    pub fn layers(&self) -> Range<usize> {
        0..self.layers
    }

    /// Of a part of the layer that is being built.
    pub fn name(&self, part: &str) -> String {
        format!("{}.layers.{}.{part}", self.prefix, self.decoder.layers.len())
    }

    /// A product in the layer that is being built, of modules with these names and outputs.
    pub fn linear<const N: usize>(&self, inputs: usize, modules: [(&str, usize); N]) -> Linear {
        Linear::new(inputs, modules.map(|(module, outputs)| (self.name(module), outputs)))
    }

    /// With its gain in the tensor of this whole name, or with none.
    pub fn norm(&self, tensor: Option<String>, width: usize) -> Norm {
        Norm::new(tensor, width, self.epsilon)
    }

    pub fn add_linear(&mut self, linear: Linear) -> LinearId {
        self.decoder.linears.push(linear);
        LinearId(self.decoder.linears.len() - 1)
    }

    pub fn add_experts(&mut self, experts: Experts) -> ExpertsId {
        self.decoder.experts.push(experts);
        ExpertsId(self.decoder.experts.len() - 1)
    }

    pub fn add_any_norm(&mut self, norm: Norm) -> NormId {
        self.decoder.norms.push(norm);
        NormId(self.decoder.norms.len() - 1)
    }

    pub fn add_norm(&mut self, module: &str, width: usize) -> NormId {
        self.add_any_norm(self.norm(Some(self.name(&format!("{module}.weight"))), width))
    }

    pub fn add_vector(&mut self, tensor: &str, len: usize) -> VectorId {
        self.decoder.vectors.push(Vector { tensor: self.name(tensor), len, taps: None });
        VectorId(self.decoder.vectors.len() - 1)
    }

    /// Llama's, over all earlier positions.
    pub fn add_attention(&mut self, has_qkv_bias: bool, has_output_bias: bool) -> Attention {
        let (qkv, place) = (self.qkv().with_bias(has_qkv_bias), self.add_pool_layer());
        self.add_attention_from(qkv, place, has_output_bias)
    }

    /// Llama's three modules.
    pub fn qkv(&self) -> Linear {
        let (queries, keys) = (self.heads.queries * self.heads.size, self.heads.kv * self.heads.size);
        let [q_proj, k_proj, v_proj, _] = self.attention_modules;
        self.linear(self.decoder.hidden, [(q_proj, queries), (k_proj, keys), (v_proj, keys)])
    }

    /// Makes room for one layer's keys and values, in the pool for its heads.
    pub fn add_pool_layer(&mut self) -> (PoolId, usize) {
        let pools = &mut self.decoder.pools;
        let index = pools.iter().position(|pool| pool.heads == self.heads).unwrap_or(pools.len());
        if index == pools.len() {
            pools.push(Pool { heads: self.heads, layers: 0 });
        }
        pools[index].layers += 1;
        (PoolId(index), pools[index].layers - 1)
    }

    pub fn add_attention_from(&mut self, qkv: Linear, place: (PoolId, usize), has_output_bias: bool) -> Attention {
        let output =
            self.linear(self.heads.queries * self.heads.size, [(self.attention_modules[3], self.decoder.hidden)]);
        Attention {
            qkv: self.add_linear(qkv),
            projected: Projected::QueriesKeysValues,
            pool: place.0,
            pool_layer: place.1,
            query_norm: None,
            key_norm: None,
            value_norm: None,
            rotary: RotaryId(0),
            score_divisor: (self.heads.size as f64).sqrt(),
            window: usize::MAX,
            sinks: None,
            is_gated: false,
            output: self.add_linear(output.with_bias(has_output_bias)),
        }
    }

    /// Qwen3's, of each query head and each key head.
    pub fn add_head_norms(&mut self, attention: &mut Attention) {
        attention.query_norm = Some(self.add_norm("self_attn.q_norm", self.heads.size));
        if attention.projected != Projected::Queries {
            attention.key_norm = Some(self.add_norm("self_attn.k_norm", self.heads.size));
        }
    }

    /// Llama's.
    pub fn add_mlp(&mut self, has_bias: bool) -> Mlp {
        self.add_mlp_under("mlp", self.intermediate, has_bias)
    }

    pub fn add_mlp_under(&mut self, parent: &str, width: usize, has_bias: bool) -> Mlp {
        self.add_mlp_of(parent, MLP_MODULES, width, has_bias)
    }

    pub fn add_mlp_of(&mut self, parent: &str, modules: [&str; 3], width: usize, has_bias: bool) -> Mlp {
        let modules = modules.map(|module| self.name(&format!("{parent}.{module}")));
        let [gate_up, down] = self.mlp(modules, width).map(|linear| self.add_linear(linear.with_bias(has_bias)));
        Mlp { gate_up, down }
    }

    /// The two products of an MLP whose gate and up projections are one module.
    pub fn fused_mlp(&self, [gate_up, down]: [&str; 2], width: usize) -> [Linear; 2] {
        let hidden = self.decoder.hidden;
        [self.linear(hidden, [(gate_up, 2 * width)]).gated(), self.linear(width, [(down, hidden)])]
    }

    /// Experts under `parent` that each have these three modules. The router has an output for each.
    pub fn add_listed_experts(
        &mut self,
        router: Linear,
        rule: Rule,
        parent: &str,
        modules: [&str; 3],
        width: usize,
    ) -> ExpertsId {
        let [gate_up, down] = self.mlp(modules.map(String::from), width);
        let layout = ExpertsLayout::Listed { parent: self.name(parent) };
        self.add_experts(Experts { count: router.outputs(), router, rule, gate_up, down, layout })
    }

    fn mlp(&self, [gate, up, down]: [String; 3], width: usize) -> [Linear; 2] {
        let hidden = self.decoder.hidden;
        [Linear::new(hidden, [(gate, width), (up, width)]).gated(), Linear::new(width, [(down, hidden)])]
    }

    /// Ends the layer that is being built, with Llama's two norms.
    pub fn push_layer(&mut self, mixer: Mixer, feed_forward: FeedForward) {
        let norms =
            ["input_layernorm", "post_attention_layernorm"].map(|module| self.add_norm(module, self.decoder.hidden));
        self.push_layer_with(norms, mixer, feed_forward);
    }

    /// With these norms before its two parts.
    pub fn push_layer_with(&mut self, norms: [NormId; 2], mixer: Mixer, feed_forward: FeedForward) {
        let [mixer_norms, feed_forward_norms] = norms.map(|before| Norms { before, after: None });
        self.decoder.layers.push(Layer {
            mixer_norms,
            mixer,
            feed_forward_norms,
            feed_forward,
            input_gate: None,
            residual_scale: self.residual_scale,
            output_scale: None,
        });
    }
}

/// `usual`, with what the configuration changes of its keys' heads and its size.
pub(super) fn heads(config: &ConfigJson, usual: Heads) -> Result<Heads> {
    const KV_KEY: &str = "num_key_value_heads";
    let kv = config.count(KV_KEY, Some(usual.kv))?;
    if !usual.queries.is_multiple_of(kv) {
        return Err(config.error(KV_KEY, "must divide `num_attention_heads`"));
    }
    Ok(Heads { queries: usual.queries, kv, size: head_size(config, "head_dim", usual.size)? })
}

pub(super) fn head_size(config: &ConfigJson, key: &str, usual: usize) -> Result<usize> {
    let size = config.count_up_to(key, Some(usual), 1 << 16)?;
    if size.is_multiple_of(2) { Ok(size) } else { Err(config.error(key, "must be even")) }
}

/// `sliding_window`, or no limit if it is null or absent.
pub(super) fn sliding_window(config: &ConfigJson) -> Result<usize> {
    match config.get::<usize>("sliding_window")? {
        Some(_) => config.count("sliding_window", None),
        None => Ok(usize::MAX),
    }
}

/// [`sliding_window`], for a family that has it in all layers or in none.
pub(super) fn common_window(config: &ConfigJson, layers: usize) -> Result<usize> {
    let window = sliding_window(config)?;
    if window != usize::MAX {
        layer_types(config, layers, &[SLIDING])?;
    }
    Ok(window)
}

/// Whether each layer has a sliding window, by `layer_types` or else by `usual`.
pub(super) fn sliding_layers(config: &ConfigJson, layers: usize, usual: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
    Ok(match layer_types(config, layers, &[FULL, SLIDING])? {
        Some(types) => types.iter().map(|name| name == SLIDING).collect(),
        None => (0..layers).map(usual).collect(),
    })
}

/// The count of experts under `key`, or under its other name `num_local_experts`, and how many a row goes through.
pub(super) fn expert_counts(config: &ConfigJson, key: &str) -> Result<(usize, usize)> {
    let key = if config.get::<usize>("num_local_experts")?.is_some() { "num_local_experts" } else { key };
    let count = config.count_up_to(key, None, MOST_EXPERTS)?;
    Ok((count, config.count_up_to("num_experts_per_tok", None, count)?))
}

/// DeepSeek's choice of experts, without its bias.
pub(super) fn sigmoid_rule(config: &ConfigJson, top_k: usize) -> Result<Rule> {
    Ok(Rule {
        scores: Scores::Sigmoid,
        is_normalized: config.flag("norm_topk_prob")?,
        scale: config.positive("routed_scaling_factor", Some(1.0))?,
        ..Rule::softmax(top_k)
    })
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
