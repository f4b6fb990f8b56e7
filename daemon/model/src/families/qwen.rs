//! Qwen2, Qwen2.5 and Qwen3, without experts.

use kvlodge_checkpoint::{ConfigJson, Result};

use super::builder::{Builder, Defaults, layer_types, sliding_window};
use crate::decoder::{Attention, Decoder, FeedForward, Mixer};

const DEFAULTS: Defaults =
    Defaults { vocabulary: 151_936, intermediate: 22_016, max_context: 32_768, kv_heads: Some(32), head_size: None };

pub(super) fn qwen2(config: &ConfigJson) -> Result<Decoder> {
    let mut builder = Builder::new(config, "model", &DEFAULTS)?;
    for window in windows(config, builder.layers().len())? {
        let attention = Attention { window, ..builder.add_attention(true, false) };
        let mlp = builder.add_mlp(false);
        builder.push_layer(Mixer::Attention(attention), FeedForward::Dense(mlp));
    }
    Ok(builder.decoder)
}

pub(super) fn qwen3(config: &ConfigJson) -> Result<Decoder> {
    let mut builder = Builder::new(config, "model", &Defaults { head_size: Some(128), ..DEFAULTS })?;
    let (has_bias, head_size) = (config.flag("attention_bias")?, builder.decoder.heads.size);
    for window in windows(config, builder.layers().len())? {
        let head_norms = Some(["self_attn.q_norm", "self_attn.k_norm"].map(|norm| builder.add_norm(norm, head_size)));
        let attention = Attention { window, head_norms, ..builder.add_attention(has_bias, has_bias) };
        let mlp = builder.add_mlp(false);
        builder.push_layer(Mixer::Attention(attention), FeedForward::Dense(mlp));
    }
    Ok(builder.decoder)
}

/// Each layer's.
fn windows(config: &ConfigJson, layers: usize) -> Result<Vec<usize>> {
    let window = if config.flag("use_sliding_window")? { sliding_window(config)? } else { None };
    let Some(window) = window else { return Ok(vec![usize::MAX; layers]) };
    let types = layer_types(config, layers, &["full_attention", "sliding_attention"])?;
    let first_sliding = config.get("max_window_layers")?.unwrap_or(28);
    let slides = |layer: usize| match &types {
        Some(types) => types[layer] == "sliding_attention",
        None => layer >= first_sliding,
    };
    Ok((0..layers).map(|layer| if slides(layer) { window } else { usize::MAX }).collect())
}
