//! Qwen2, Qwen2.5, and Qwen3 with or without experts.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::{Value, json};

use super::builder::{Builder, MLP_MODULES, common_window, expert_counts, sliding_layers, sliding_window};
use crate::decoder::{Attention, Decoder, ExpertsId, FeedForward, Mixer, Rule};

fn defaults() -> Value {
    json!({
        "vocab_size": 151_936, "intermediate_size": 22_016, "max_position_embeddings": 32_768,
        "num_key_value_heads": 32, "sliding_window": 4096,
    })
}

pub(super) fn qwen2(config: &ConfigJson) -> Result<Decoder> {
    let config = &config.with_defaults(defaults());
    let mut builder = Builder::new(config, "model")?;
    for window in windows(config, builder.layers().len())? {
        let attention = Attention { window, ..builder.add_attention(true, false) };
        let mlp = builder.add_mlp(false);
        builder.push_layer(Mixer::Attention(attention), FeedForward::Dense(mlp));
    }
    Ok(builder.decoder)
}

pub(super) fn qwen3(config: &ConfigJson) -> Result<Decoder> {
    let config = &config.with_defaults(json!({"head_dim": 128})).with_defaults(defaults());
    let mut builder = Builder::new(config, "model")?;
    for window in windows(config, builder.layers().len())? {
        let attention = add_qwen3_attention(config, &mut builder, window)?;
        let mlp = builder.add_mlp(false);
        builder.push_layer(attention, FeedForward::Dense(mlp));
    }
    Ok(builder.decoder)
}

pub(super) fn qwen3_moe(config: &ConfigJson) -> Result<Decoder> {
    let own_defaults = json!({
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4,
        "num_experts": 128, "num_experts_per_tok": 8,
    });
    let config = &config.with_defaults(own_defaults).with_defaults(defaults());
    let mut builder = Builder::new(config, "model")?;
    let window =
        if config.flag("use_sliding_window")? { common_window(config, builder.layers().len())? } else { usize::MAX };
    let (count, top_k) = expert_counts(config, "num_experts")?;
    let rule = Rule { is_normalized: config.flag("norm_topk_prob")?, ..Rule::softmax(top_k) };
    let width = config.count("moe_intermediate_size", Some(768))?;
    let has_experts = layers_with_experts(config)?;
    for layer in builder.layers() {
        let attention = add_qwen3_attention(config, &mut builder, window)?;
        let feed_forward = if has_experts(layer) {
            FeedForward::Experts { routed: add_experts(&mut builder, count, rule, width), shared: None }
        } else {
            FeedForward::Dense(builder.add_mlp(false))
        };
        builder.push_layer(attention, feed_forward);
    }
    Ok(builder.decoder)
}

/// Says whether a layer has experts.
pub(super) fn layers_with_experts(config: &ConfigJson) -> Result<impl Fn(usize) -> bool> {
    let step = config.count("decoder_sparse_step", Some(1))?;
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    Ok(move |layer: usize| (layer + 1).is_multiple_of(step) && !dense_layers.contains(&layer))
}

pub(super) fn add_experts(builder: &mut Builder, count: usize, rule: Rule, width: usize) -> ExpertsId {
    let router = builder.linear(builder.decoder.hidden, [("mlp.gate", count)]);
    builder.add_listed_experts(router, rule, "mlp.experts", MLP_MODULES, width)
}

fn add_qwen3_attention(config: &ConfigJson, builder: &mut Builder, window: usize) -> Result<Mixer> {
    let has_bias = config.flag("attention_bias")?;
    let mut attention = Attention { window, ..builder.add_attention(has_bias, has_bias) };
    builder.add_head_norms(&mut attention);
    Ok(Mixer::Attention(attention))
}

/// Each layer's.
fn windows(config: &ConfigJson, layers: usize) -> Result<Vec<usize>> {
    let window = if config.flag("use_sliding_window")? { sliding_window(config)? } else { usize::MAX };
    if window == usize::MAX {
        return Ok(vec![window; layers]);
    }
    let first_sliding: usize = config.get("max_window_layers")?.unwrap_or(28);
    let sliding = sliding_layers(config, layers, |layer| layer >= first_sliding)?;
    Ok(sliding.into_iter().map(|slides| if slides { window } else { usize::MAX }).collect())
}
