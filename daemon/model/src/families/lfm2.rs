//! LFM2: short convolutions in most layers, and attention in the others.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::builder::{Builder, FULL, expert_counts, layer_types, sigmoid_rule};
use super::hybrid;
use crate::decoder::{Decoder, FeedForward, Mixer, Rule};

/// The gate, up and down projections of an MLP.
const MLP_MODULES: [&str; 3] = ["w1", "w3", "w2"];

pub(super) fn dense(config: &ConfigJson) -> Result<Decoder> {
    let config = &config.with_defaults(json!({"hidden_size": 2560, "block_ffn_dim_multiplier": 1.0}));
    let width = adjusted_width(config)?;
    describe(config, |builder| Ok(add_mlp(builder, width)))
}

pub(super) fn with_experts(config: &ConfigJson) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "hidden_size": 2048, "intermediate_size": 7168, "num_experts": 32, "num_experts_per_tok": 4,
        "norm_topk_prob": true, "use_expert_bias": true,
    }));
    config.require::<Vec<String>>("layer_types")?;
    let (count, top_k) = expert_counts(config, "num_experts")?;
    let rule = sigmoid_rule(config, top_k)?;
    let width = config.count("moe_intermediate_size", Some(1792))?;
    let dense_layers: usize = config.get("num_dense_layers")?.unwrap_or(2);
    describe(config, |builder| {
        if builder.decoder.layers.len() < dense_layers {
            return Ok(add_mlp(builder, builder.intermediate));
        }
        let router = builder.linear(builder.decoder.hidden, [("feed_forward.gate", count)]);
        let has_bias = config.flag("use_expert_bias")?;
        let selection_bias = has_bias.then(|| builder.add_vector("feed_forward.expert_bias", count));
        let rule = Rule { selection_bias, ..rule };
        let routed = builder.add_listed_experts(router, rule, "feed_forward.experts", MLP_MODULES, width);
        Ok(FeedForward::Experts { routed, shared: None })
    })
}

fn describe(config: &ConfigJson, add_feed_forward: impl Fn(&mut Builder) -> Result<FeedForward>) -> Result<Decoder> {
    let mut config = config.with_defaults(json!({
        "vocab_size": 65_536, "num_key_value_heads": 8, "max_position_embeddings": 128_000, "rope_theta": 1e6,
        "tie_word_embeddings": true, "conv_L_cache": 3,
    }));
    config.values.insert("rms_norm_eps".into(), json!(config.positive("norm_eps", Some(1e-5))?));
    let mut builder = Builder::new(&config, "model")?;
    builder.decoder.is_tied = config.get("tie_embedding")?.unwrap_or(builder.decoder.is_tied);
    builder.decoder.norms[builder.decoder.final_norm.0].tensor = Some("model.embedding_norm.weight".into());
    builder.attention_modules[3] = "self_attn.out_proj";
    let (taps, has_bias) = (hybrid::taps(&config, "conv_L_cache")?, config.flag("conv_bias")?);

    for attends in attention_layers(&config, builder.layers().len())? {
        let mixer = if attends { add_attention(&mut builder) } else { add_convolution(&mut builder, taps, has_bias) };
        let feed_forward = add_feed_forward(&mut builder)?;
        let norms = ["operator_norm", "ffn_norm"].map(|module| builder.add_norm(module, builder.decoder.hidden));
        builder.push_layer_with(norms, mixer, feed_forward);
    }
    Ok(builder.decoder)
}

fn attention_layers(config: &ConfigJson, layers: usize) -> Result<Vec<bool>> {
    if let Some(types) = layer_types(config, layers, &[FULL, "conv"])? {
        return Ok(types.iter().map(|name| name == FULL).collect());
    }
    let listed: Option<Vec<usize>> = config.get("full_attn_idxs")?;
    Ok((0..layers).map(|layer| listed.as_ref().is_none_or(|listed| listed.contains(&layer))).collect())
}

/// The file may state half as much again as the tensors have, before rounding.
fn adjusted_width(config: &ConfigJson) -> Result<usize> {
    const MULTIPLIER: &str = "block_ffn_dim_multiplier";
    let stated = config.count("block_ff_dim", Some(config.count("intermediate_size", Some(12_288))?))?;
    if config.get("block_auto_adjust_ff_dim")? == Some(false) {
        return Ok(stated);
    }
    let width = 2 * stated / 3;
    let Some(multiplier) = config.get::<f64>(MULTIPLIER)? else { return Ok(width.max(1)) };
    let width = (multiplier * width as f64) as usize;
    if !(1..=1 << 24).contains(&width) {
        return Err(config.error(MULTIPLIER, &format!("gives an MLP of width {width}")));
    }
    Ok(width.next_multiple_of(config.count("block_multiple_of", Some(256))?))
}

fn add_attention(builder: &mut Builder) -> Mixer {
    let mut attention = builder.add_attention(false, false);
    attention.query_norm = Some(builder.add_norm("self_attn.q_layernorm", builder.heads.size));
    attention.key_norm = Some(builder.add_norm("self_attn.k_layernorm", builder.heads.size));
    Mixer::Attention(attention)
}

fn add_convolution(builder: &mut Builder, taps: usize, has_bias: bool) -> Mixer {
    let hidden = builder.decoder.hidden;
    let input = builder.linear(hidden, [("conv.in_proj", 3 * hidden)]).with_bias(has_bias);
    let convolution = hybrid::add_convolution(builder, "conv.conv", [hidden, taps], has_bias);
    hybrid::add_recurrence(builder, "conv", input, convolution, None)
}

fn add_mlp(builder: &mut Builder, width: usize) -> FeedForward {
    FeedForward::Dense(builder.add_mlp_of("feed_forward", MLP_MODULES, width, false))
}
