//! Granite: Llama with four multipliers, and experts or a fused MLP in the place of Llama's.

use kvlodge_checkpoint::{ConfigJson, Result};

use super::builder::{Builder, layer_types};
use crate::decoder::{Attention, Decoder, Experts, ExpertsId, ExpertsLayout, FeedForward, Mixer, Mlp, Rule};

pub(super) fn dense(config: &ConfigJson) -> Result<Decoder> {
    let has_bias = config.flag("mlp_bias")?;
    describe(config, |builder| Ok(FeedForward::Dense(builder.add_mlp(has_bias))))
}

pub(super) fn with_experts(config: &ConfigJson) -> Result<Decoder> {
    describe(config, |builder| Ok(FeedForward::Experts { routed: add_experts(config, builder)?, shared: None }))
}

/// Granite 4.0, where all layers are of attention.
pub(super) fn hybrid(config: &ConfigJson) -> Result<Decoder> {
    let has_experts = config.get::<usize>("num_local_experts")? != Some(0);
    let shared_width = config.count("shared_intermediate_size", Some(1024))?;
    let mut decoder = describe(config, |builder| {
        let [gate_up, down] = builder.fused_mlp(["shared_mlp.input_linear", "shared_mlp.output_linear"], shared_width);
        let shared = Mlp { gate_up: builder.add_linear(gate_up), down: builder.add_linear(down) };
        if !has_experts {
            return Ok(FeedForward::Dense(shared));
        }
        Ok(FeedForward::Experts { routed: add_experts(config, builder)?, shared: Some(shared) })
    })?;
    if layer_types(config, decoder.layers.len(), &["attention", "full_attention"])?.is_none() {
        return Err(config.error("layer_types", "is missing, which means Mamba layers, and those are not supported"));
    }
    if config.get::<String>("position_embedding_type")?.as_deref() != Some("rope") {
        decoder.rotaries[0].frequencies.fill(0.0);
    }
    Ok(decoder)
}

fn describe(config: &ConfigJson, add_feed_forward: impl Fn(&mut Builder) -> Result<FeedForward>) -> Result<Decoder> {
    let multiplier = |key| config.positive(key, Some(1.0));
    let mut builder = Builder::new(config, "model")?;
    builder.decoder.embedding_scale = multiplier("embedding_multiplier")?;
    builder.decoder.logit_scale = multiplier("logits_scaling")?.recip();
    builder.residual_scale = multiplier("residual_multiplier")?;
    let score_divisor = f64::from(multiplier("attention_multiplier")?).recip();
    let has_bias = config.flag("attention_bias")?;
    for _ in builder.layers() {
        let attention = Attention { score_divisor, ..builder.add_attention(has_bias, has_bias) };
        let feed_forward = add_feed_forward(&mut builder)?;
        builder.push_layer(Mixer::Attention(attention), feed_forward);
    }
    Ok(builder.decoder)
}

fn add_experts(config: &ConfigJson, builder: &mut Builder) -> Result<ExpertsId> {
    let count = config.count("num_local_experts", Some(8))?;
    let top_k = config.count_up_to("num_experts_per_tok", Some(2), count)?;
    let router = builder.linear(builder.decoder.hidden, [("block_sparse_moe.router.layer", count)]);
    let modules = ["block_sparse_moe.input_linear", "block_sparse_moe.output_linear"];
    let [gate_up, down] = builder.fused_mlp(modules, builder.intermediate);
    let (rule, layout) = (Rule::softmax(top_k), ExpertsLayout::Stacked);
    Ok(builder.add_experts(Experts { count, router, rule, gate_up, down, layout }))
}
