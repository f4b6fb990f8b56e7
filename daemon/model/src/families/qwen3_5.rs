//! Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::{Value, json};

use super::builder::{Builder, FULL, expert_counts, layer_types};
use super::hybrid::{self, LINEAR};
use super::{qwen, towers};
use crate::decoder::{Attention, Columns, Decoder, FeedForward, Linear, Mixer, Rule};
use crate::recurrence::{StateHeads, Update};

const DELTA_NET: &str = "linear_attn";

/// Describes a Gated DeltaNet's input product.
type Input = fn(&Builder, StateHeads) -> Linear;

pub(super) fn dense_text(config: &ConfigJson) -> Result<Decoder> {
    dense_under(config, "model").map(text_alone)
}

pub(super) fn experts_text(config: &ConfigJson) -> Result<Decoder> {
    experts_under(config, "model").map(text_alone)
}

pub(super) fn dense_with_tower(config: &ConfigJson) -> Result<Decoder> {
    with_tower(config, "qwen3_5_text", dense_under)
}

pub(super) fn experts_with_tower(config: &ConfigJson) -> Result<Decoder> {
    with_tower(config, "qwen3_5_moe_text", experts_under)
}

pub(super) fn next(config: &ConfigJson) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 151_936, "intermediate_size": 5632, "num_hidden_layers": 48, "num_experts": 512,
        "num_experts_per_tok": 10, "norm_topk_prob": true,
    }));
    let config = &config.with_defaults(defaults_with_experts());
    let has_experts = qwen::layers_with_experts(config)?;
    describe(config, "model", grouped_input, |builder| {
        if !has_experts(builder.decoder.layers.len()) {
            return Ok(FeedForward::Dense(builder.add_mlp(false)));
        }
        add_experts(config, builder, config.flag("norm_topk_prob")?)
    })
}

/// A decoder that was saved without its tower may keep the names that it had beside it.
fn text_alone(decoder: Decoder) -> Decoder {
    Decoder { aliases: &[("model.", "model.language_model.")], ..decoder }
}

fn with_tower(
    config: &ConfigJson,
    text_type: &str,
    describe: fn(&ConfigJson, &'static str) -> Result<Decoder>,
) -> Result<Decoder> {
    let decoder = towers::text_only(config, &[text_type], describe)?;
    let text = config.section_or_empty("text_config")?;
    Ok(Decoder {
        is_tied: config.flag("tie_word_embeddings")? || text.flag("tie_word_embeddings")?,
        // An adapter that was trained on the decoder alone has these names.
        aliases: &[("model.language_model.", "model.")],
        ..decoder
    })
}

fn defaults_with_experts() -> Value {
    json!({
        "hidden_size": 2048, "num_key_value_heads": 2, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    })
}

fn dense_under(config: &ConfigJson, prefix: &'static str) -> Result<Decoder> {
    let config = &config.with_defaults(json!({"intermediate_size": 12_288, "num_key_value_heads": 4}));
    describe(config, prefix, separate_input, |builder| Ok(FeedForward::Dense(builder.add_mlp(false))))
}

fn experts_under(config: &ConfigJson, prefix: &'static str) -> Result<Decoder> {
    let own_defaults = json!({"num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8});
    let config = &config.with_defaults(own_defaults).with_defaults(defaults_with_experts());
    describe(config, prefix, separate_input, |builder| add_experts(config, builder, true))
}

fn describe(
    config: &ConfigJson,
    prefix: &'static str,
    input: Input,
    add_feed_forward: impl Fn(&mut Builder) -> Result<FeedForward>,
) -> Result<Decoder> {
    let config = &for_text(config.with_defaults(json!({
        "vocab_size": 248_320, "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    })));
    // Other servers read these two, and transformers does not.
    config.allow_only("attn_output_gate", &[json!(true)])?;
    config.allow_only("output_gate_type", &[json!("silu"), json!("swish")])?;
    let mut builder = Builder::with_partial_rotation(config, prefix)?;
    let head_keys = ["linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"];
    let (heads, taps) = (hybrid::state_heads(config, head_keys)?, hybrid::taps(config, "linear_conv_kernel_dim")?);
    let types = layer_types(config, builder.layers().len(), &[FULL, LINEAR])?;
    let interval = config.count("full_attention_interval", Some(4))?;

    for layer in builder.layers() {
        let attends = types.as_ref().map_or((layer + 1).is_multiple_of(interval), |types| types[layer] == FULL);
        let mixer = if attends {
            add_gated_attention(&mut builder, config.flag("attention_bias")?)
        } else {
            add_delta_net(&mut builder, input, heads, taps)
        };
        let feed_forward = add_feed_forward(&mut builder)?;
        builder.push_layer(mixer, feed_forward);
    }

    // Gains are stored as their distance from 1, but for those of Gated DeltaNet.
    let mut decoder = builder.decoder;
    let plain: Vec<_> = decoder.recurrences().filter_map(|recurrence| recurrence.scan).map(|scan| scan.norm).collect();
    for norm in &mut decoder.norms {
        norm.offset = 1.0;
    }
    for norm in plain {
        decoder.norms[norm.0].offset = 0.0;
    }
    Ok(decoder)
}

/// Multimodal rotation has three positions for a token. In text they are equal, so its sections make no difference.
fn for_text(mut config: ConfigJson) -> ConfigJson {
    for key in ["rope_parameters", "rope_scaling"] {
        if let Some(section) = config.values.get_mut(key).and_then(Value::as_object_mut) {
            section.retain(|key, _| key != "mrope_section" && key != "mrope_interleaved");
        }
    }
    config
}

/// `q_proj` has each head's gate after its query.
fn add_gated_attention(builder: &mut Builder, has_bias: bool) -> Mixer {
    let mut qkv = builder.qkv().with_bias(has_bias);
    qkv.modules[0].outputs *= 2;
    let [queries, gates] = Columns::interleaved(0, builder.heads.queries, [builder.heads.size; 2]);
    qkv.order = vec![queries, Columns::once(qkv.first_output(1)..qkv.outputs()), gates];
    let place = builder.add_pool_layer();
    let mut attention = Attention { is_gated: true, ..builder.add_attention_from(qkv, place, has_bias) };
    builder.add_head_norms(&mut attention);
    Mixer::Attention(attention)
}

fn add_delta_net(builder: &mut Builder, input: Input, heads: StateHeads, taps: usize) -> Mixer {
    let input = input(builder, heads);
    let convolution = hybrid::add_convolution(builder, "linear_attn.conv1d", [heads.channels(), taps], false);
    let scan = hybrid::add_scan(builder, DELTA_NET, heads, Update::Delta);
    hybrid::add_recurrence(builder, DELTA_NET, input, convolution, Some(scan))
}

/// Qwen3.5's.
fn separate_input(builder: &Builder, heads: StateHeads) -> Linear {
    let modules = [
        ("linear_attn.in_proj_qkv", heads.channels()),
        ("linear_attn.in_proj_z", heads.value_width()),
        ("linear_attn.in_proj_a", heads.values),
        ("linear_attn.in_proj_b", heads.values),
    ];
    builder.linear(builder.decoder.hidden, modules)
}

/// Qwen3-Next's, whose two modules keep each key head's outputs together.
fn grouped_input(builder: &Builder, heads: StateHeads) -> Linear {
    let (first_width, sharing) = (heads.channels() + heads.value_width(), heads.values / heads.keys);
    let modules = [("linear_attn.in_proj_qkvz", first_width), ("linear_attn.in_proj_ba", 2 * heads.values)];
    let widths = [heads.key_size, heads.key_size, sharing * heads.value_size, sharing * heads.value_size];
    let [queries, keys, values, gates] = Columns::interleaved(0, heads.keys, widths);
    let [strengths, steps] = Columns::interleaved(first_width, heads.keys, [sharing; 2]);
    let order = vec![queries, keys, values, gates, steps, strengths];
    Linear { order, ..builder.linear(builder.decoder.hidden, modules) }
}

fn add_experts(config: &ConfigJson, builder: &mut Builder, is_normalized: bool) -> Result<FeedForward> {
    let (count, top_k) = expert_counts(config, "num_experts")?;
    let rule = Rule { is_normalized, ..Rule::softmax(top_k) };
    let gate = builder.linear(builder.decoder.hidden, [("mlp.shared_expert_gate", 1)]);
    let shared_width = config.count("shared_expert_intermediate_size", None)?;
    Ok(FeedForward::GatedShared {
        routed: qwen::add_experts(builder, count, rule, config.count("moe_intermediate_size", None)?),
        shared: builder.add_mlp_under("mlp.shared_expert", shared_width, false),
        gate: builder.add_linear(gate),
    })
}
