//! Gemma 3: sliding and global layers with a rotary embedding each, and a norm before and after every part.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::builder::{Builder, FULL, SLIDING, sliding_layers, sliding_window};
use super::rotary::Rope;
use super::towers;
use crate::decoder::{Activation, Attention, Decoder, FeedForward, Layer, Mixer, Norms, RotaryId};

pub(super) fn text(config: &ConfigJson) -> Result<Decoder> {
    describe_under(config, "model")
}

pub(super) fn with_tower(config: &ConfigJson) -> Result<Decoder> {
    towers::text_only(config, &["gemma3_text"], |text, prefix| {
        // transformers applies it only to a model without a tower.
        text.allow_only("final_logit_softcapping", &[])?;
        describe_under(text, prefix)
    })
}

fn describe_under(config: &ConfigJson, prefix: &'static str) -> Result<Decoder> {
    let config = &config.with_defaults(json!({"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096}));
    config.allow_only("use_bidirectional_attention", &[json!(false)])?;
    config.allow_only("per_layer_config", &[json!({})])?;
    let mut builder = builder(config, prefix)?;
    for rope in ropes(config)? {
        rope.refuse_partial()?;
        builder.decoder.rotaries.push(rope.rotary(builder.heads.size)?);
    }
    let (has_bias, window) = (config.flag("attention_bias")?, sliding_window(config)?);
    let score_divisor = f64::from(config.positive("query_pre_attn_scalar", Some(256.0))?).sqrt();
    let period = config.count("sliding_window_pattern", Some(6))?;

    for slides in sliding_layers(config, builder.layers().len(), |layer| !(layer + 1).is_multiple_of(period))? {
        let mut attention = Attention {
            rotary: RotaryId(usize::from(slides)),
            window: if slides { window } else { usize::MAX },
            score_divisor,
            ..builder.add_attention(has_bias, has_bias)
        };
        builder.add_head_norms(&mut attention);
        let mlp = builder.add_mlp(false);
        let layer = layer(&mut builder, attention, FeedForward::Dense(mlp));
        builder.decoder.layers.push(layer);
    }
    for norm in &mut builder.decoder.norms {
        norm.offset = 1.0;
    }
    Ok(builder.decoder)
}

/// Of the global layers, and of the sliding ones.
fn ropes(config: &ConfigJson) -> Result<[Rope<'_>; 2]> {
    let parameters = config.section_or_empty("rope_parameters")?;
    if let Some(key) = parameters.values.keys().find(|key| *key != FULL && *key != SLIDING) {
        return Err(parameters.error(key, &format!("is not supported: it belongs under `{FULL}` or `{SLIDING}`")));
    }
    let mut global = parameters.section_or_empty(FULL)?;
    if let Some(scaling) = config.section("rope_scaling")? {
        if !scaling.values.is_empty() && !scaling.values.contains_key("rope_type") {
            return Err(scaling.error("rope_type", "is missing"));
        }
        global = scaling.with_defaults(global.values.into());
    }
    let rope = |section: ConfigJson, key: &str, theta: f32| {
        Rope::new(config, section.with_defaults(json!({"rope_theta": config.positive(key, Some(theta))?})))
    };
    Ok([rope(global, "rope_theta", 1e6)?, rope(parameters.section_or_empty(SLIDING)?, "rope_local_base_freq", 1e4)?])
}

/// With what Gemma 4 has too, and no rotary embeddings yet.
pub(super) fn builder(config: &ConfigJson, prefix: &'static str) -> Result<Builder> {
    let config = &config.with_defaults(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
    }));
    config.allow_only("hidden_activation", &[json!("gelu_pytorch_tanh")])?;
    // transformers reads it and then caps nothing, so there is no telling what such a model was trained with.
    config.allow_only("attn_logit_softcapping", &[])?;
    let mut builder = Builder::without_rotary(config, prefix)?;
    builder.decoder.activation = Activation::Gelu;
    builder.decoder.embedding_scale = (builder.decoder.hidden as f32).sqrt();
    if config.get::<f32>("final_logit_softcapping")?.is_some() {
        builder.decoder.logit_cap = Some(config.positive("final_logit_softcapping", None)?);
    }
    Ok(builder)
}

/// With Gemma's four norms.
pub(super) fn layer(builder: &mut Builder, attention: Attention, feed_forward: FeedForward) -> Layer {
    let mut norms = |modules: [&str; 2]| {
        let [before, after] = modules.map(|module| builder.add_norm(module, builder.decoder.hidden));
        Norms { before, after: Some(after) }
    };
    Layer {
        mixer_norms: norms(["input_layernorm", "post_attention_layernorm"]),
        mixer: Mixer::Attention(attention),
        feed_forward_norms: norms(["pre_feedforward_layernorm", "post_feedforward_layernorm"]),
        feed_forward,
        input_gate: None,
        residual_scale: 1.0,
        output_scale: None,
    }
}
