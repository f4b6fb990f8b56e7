//! Mistral, Mixtral and Ministral 3, with one sliding window for all layers or none.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::builder::{Builder, common_window, expert_counts};
use super::rotary::Rope;
use super::towers;
use crate::decoder::{Attention, Decoder, FeedForward, Mixer, QueryGrowth, Rule};

pub(super) fn mistral(config: &ConfigJson) -> Result<Decoder> {
    mistral_under(config, "model")
}

pub(super) fn ministral3(config: &ConfigJson) -> Result<Decoder> {
    ministral3_under(config, "model")
}

/// One of those two beside a vision tower.
pub(super) fn mistral3(config: &ConfigJson) -> Result<Decoder> {
    towers::text_only(config, &["mistral", "ministral3"], |text, prefix| {
        let is_ministral = text.get::<String>("model_type")?.as_deref() == Some("ministral3");
        if is_ministral { ministral3_under(text, prefix) } else { mistral_under(text, prefix) }
    })
}

pub(super) fn mixtral(config: &ConfigJson) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    let (count, top_k) = expert_counts(config, "num_local_experts")?;
    let decoder = describe(config, "model", |builder| {
        let router = builder.linear(builder.decoder.hidden, [("block_sparse_moe.gate", count)]);
        let (rule, width) = (Rule::softmax(top_k), builder.intermediate);
        let routed = builder.add_listed_experts(router, rule, "block_sparse_moe.experts", ["w1", "w3", "w2"], width);
        FeedForward::Experts { routed, shared: None }
    })?;
    Ok(Decoder { aliases: &[(".block_sparse_moe.", ".mlp.")], ..decoder })
}

fn mistral_under(config: &ConfigJson, prefix: &'static str) -> Result<Decoder> {
    describe(&config.with_defaults(json!({"sliding_window": 4096})), prefix, add_dense)
}

fn ministral3_under(config: &ConfigJson, prefix: &'static str) -> Result<Decoder> {
    // A file in the older spelling takes none of the default `rope_parameters`.
    let has_scaling = !config.section_or_empty("rope_scaling")?.values.is_empty();
    let config = config.with_defaults(if has_scaling { json!({"rope_parameters": null}) } else { json!({}) });
    let config = &config.with_defaults(json!({
        "vocab_size": 131_072, "num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
            "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
        },
    }));
    let mut decoder = describe(config, prefix, add_dense)?;
    let rope = Rope::of_all_layers(config)?.section;
    if let Some(rate) = rope.get("llama_4_scaling_beta")? {
        let period = rope.count("original_max_position_embeddings", None)?;
        decoder.rotaries[0].query_growth = Some(QueryGrowth { rate, period });
    }
    Ok(decoder)
}

fn add_dense(builder: &mut Builder) -> FeedForward {
    FeedForward::Dense(builder.add_mlp(false))
}

fn describe(
    config: &ConfigJson,
    prefix: &'static str,
    add_feed_forward: impl Fn(&mut Builder) -> FeedForward,
) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "intermediate_size": 14_336, "max_position_embeddings": 131_072, "num_key_value_heads": 8,
    }));
    let mut builder = Builder::new(config, prefix)?;
    let window = common_window(config, builder.layers().len())?;
    for _ in builder.layers() {
        let attention = Attention { window, ..builder.add_attention(false, false) };
        let feed_forward = add_feed_forward(&mut builder);
        builder.push_layer(Mixer::Attention(attention), feed_forward);
    }
    Ok(builder.decoder)
}
