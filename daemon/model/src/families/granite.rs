//! Granite: Llama with four multipliers, and experts or a fused MLP in the place of Llama's. Granite 4.0 H has
//! Mamba-2 in most layers.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::builder::{Builder, FULL, layer_types};
use super::hybrid::{self, MAMBA, Mamba};
use crate::decoder::{Attention, Decoder, Experts, ExpertsId, ExpertsLayout, FeedForward, Mixer, Mlp, Rule};

pub(super) fn dense(config: &ConfigJson) -> Result<Decoder> {
    let has_bias = config.flag("mlp_bias")?;
    describe(config, add_attention, |builder| Ok(FeedForward::Dense(builder.add_mlp(has_bias))))
}

pub(super) fn with_experts(config: &ConfigJson) -> Result<Decoder> {
    describe(config, add_attention, |builder| {
        Ok(FeedForward::Experts { routed: add_experts(config, builder)?, shared: None })
    })
}

/// Granite 4.0.
pub(super) fn hybrid(config: &ConfigJson) -> Result<Decoder> {
    let has_experts = config.get::<usize>("num_local_experts")? != Some(0);
    let shared_width = config.count("shared_intermediate_size", Some(1024))?;
    let layers = config.count("num_hidden_layers", Some(32))?;
    let types = layer_types(config, layers, &[MAMBA, ["attention", FULL]].concat())?;
    let add_mixer = |config: &ConfigJson, builder: &mut Builder| {
        let layer = builder.decoder.layers.len();
        if types.as_ref().is_none_or(|types| MAMBA.contains(&types[layer].as_str())) {
            return Ok(mamba(config, builder.decoder.hidden)?.add(builder, "mamba"));
        }
        add_attention(config, builder)
    };
    let mut decoder = describe(config, add_mixer, |builder| {
        let [gate_up, down] = builder.fused_mlp(["shared_mlp.input_linear", "shared_mlp.output_linear"], shared_width);
        let shared = Mlp { gate_up: builder.add_linear(gate_up), down: builder.add_linear(down) };
        if !has_experts {
            return Ok(FeedForward::Dense(shared));
        }
        Ok(FeedForward::Experts { routed: add_experts(config, builder)?, shared: Some(shared) })
    })?;
    if config.get::<String>("position_embedding_type")?.as_deref() != Some("rope") {
        decoder.rotaries[0].frequencies.fill(0.0);
    }
    Ok(decoder)
}

fn describe(
    config: &ConfigJson,
    add_mixer: impl Fn(&ConfigJson, &mut Builder) -> Result<Mixer>,
    add_feed_forward: impl Fn(&mut Builder) -> Result<FeedForward>,
) -> Result<Decoder> {
    let multiplier = |key| config.positive(key, Some(1.0));
    let mut builder = Builder::new(config, "model")?;
    builder.decoder.embedding_scale = multiplier("embedding_multiplier")?;
    builder.decoder.logit_scale = multiplier("logits_scaling")?.recip();
    builder.residual_scale = multiplier("residual_multiplier")?;
    for _ in builder.layers() {
        let mixer = add_mixer(config, &mut builder)?;
        let feed_forward = add_feed_forward(&mut builder)?;
        builder.push_layer(mixer, feed_forward);
    }
    Ok(builder.decoder)
}

fn add_attention(config: &ConfigJson, builder: &mut Builder) -> Result<Mixer> {
    let score_divisor = f64::from(config.positive("attention_multiplier", Some(1.0))?).recip();
    let has_bias = config.flag("attention_bias")?;
    Ok(Mixer::Attention(Attention { score_divisor, ..builder.add_attention(has_bias, has_bias) }))
}

fn mamba(config: &ConfigJson, hidden: usize) -> Result<Mamba> {
    const HEAD_SIZE: &str = "mamba_d_head";
    let mut config = config.with_defaults(json!({
        "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, HEAD_SIZE: "auto", "mamba_d_conv": 4,
        "mamba_conv_bias": true,
    }));
    hybrid::refuse_step_limit(&config, "time_step_limit")?;
    let width = config.count("mamba_expand", Some(2))? * hidden;
    if config.values[HEAD_SIZE] == "auto" {
        config.values.insert(HEAD_SIZE.into(), json!(width / config.count("mamba_n_heads", None)?));
    }
    let heads = hybrid::state_heads(&config, ["mamba_n_groups", "mamba_n_heads", "mamba_d_state", HEAD_SIZE])?;
    if heads.value_width() != width {
        return Err(config.error(HEAD_SIZE, "times `mamba_n_heads` must be `mamba_expand` times `hidden_size`"));
    }
    Ok(Mamba {
        heads,
        taps: hybrid::taps(&config, "mamba_d_conv")?,
        has_bias: config.flag("mamba_proj_bias")?,
        has_convolution_bias: config.flag("mamba_conv_bias")?,
    })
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
