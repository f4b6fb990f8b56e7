//! Gemma 4: Gemma 3 with larger heads in its global layers, and by its size shared keys and values, an embedding for
//! each layer, or experts.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::builder::{Builder, FULL, MLP_MODULES, MOST_EXPERTS, SLIDING, head_size, heads, sliding_layers};
use super::rotary::Rope;
use super::{gemma3, towers};
use crate::decoder::{
    Attention, Decoder, FeedForward, Heads, InputGate, Layer, LayerInputs, Linear, Mlp, Norm, PoolId, Projected,
    RotaryId, Rule,
};

/// What all sliding layers have in common, or all global ones.
struct Kind {
    heads: Heads,
    rotary: RotaryId,
    window: usize,
    projected: Projected,
    /// Where the latest of them keeps its keys and values.
    place: Option<(PoolId, usize)>,
}

pub(super) fn text(config: &ConfigJson) -> Result<Decoder> {
    describe_under(config, "model")
}

pub(super) fn with_towers(config: &ConfigJson) -> Result<Decoder> {
    towers::text_only(config, &["gemma4_text"], describe_under)
}

fn describe_under(config: &ConfigJson, prefix: &'static str) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 262_144, "num_hidden_layers": 30, "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            SLIDING: {"rope_theta": 1e4},
        },
    }));
    config.allow_only("use_bidirectional_attention", &[json!("vision")])?;
    config.allow_only("rope_scaling", &[])?;
    let mut builder = gemma3::builder(config, prefix)?;
    builder.decoder.layer_inputs = add_layer_inputs(config, &mut builder, prefix)?;

    let layers = builder.layers().len();
    let mut sliding = sliding_layers(config, layers, |layer| !(layer + 1).is_multiple_of(6))?;
    // As in transformers, whatever `layer_types` says.
    sliding[layers - 1] = false;
    let global = add_kind(config, &mut builder, &sliding, false)?;
    let mut kinds = [global, add_kind(config, &mut builder, &sliding, true)?];
    let shared_layers: usize = config.get("num_kv_shared_layers")?.unwrap_or(0);

    for (index, slides) in sliding.into_iter().enumerate() {
        let is_shared = layers - index <= shared_layers;
        let attention = add_attention(config, &mut builder, &mut kinds[usize::from(slides)], is_shared)?;
        let widening = if is_shared && config.flag("use_double_wide_mlp")? { 2 } else { 1 };
        let dense = builder.add_mlp_under("mlp", widening * builder.intermediate, false);
        let feed_forward = if config.flag("enable_moe_block")? {
            add_experts(config, &mut builder, dense)?
        } else {
            FeedForward::Dense(dense)
        };
        let layer = Layer {
            input_gate: add_input_gate(&mut builder),
            output_scale: Some(builder.add_vector("layer_scalar", 1)),
            ..gemma3::layer(&mut builder, attention, feed_forward)
        };
        builder.decoder.layers.push(layer);
    }
    Ok(builder.decoder)
}

fn add_kind(config: &ConfigJson, builder: &mut Builder, sliding: &[bool], slides: bool) -> Result<Kind> {
    let keys_are_values = !slides && config.flag("attention_k_eq_v")?;
    let heads = match config.section("per_layer_config")? {
        Some(overrides) => overridden_heads(&overrides, builder.heads, sliding, slides)?,
        None if slides => builder.heads,
        None => global_heads(config, builder.heads, keys_are_values)?,
    };
    let section = config.section_or_empty("rope_parameters")?.section_or_empty(if slides { SLIDING } else { FULL })?;
    let rope = Rope::new(config, section)?;
    rope.refuse_partial()?;
    builder.decoder.rotaries.push(rope.rotary(heads.size)?);
    Ok(Kind {
        heads,
        rotary: RotaryId(builder.decoder.rotaries.len() - 1),
        window: if slides { config.count("sliding_window", Some(512))? } else { usize::MAX },
        projected: if keys_are_values { Projected::QueriesKeys } else { Projected::QueriesKeysValues },
        place: None,
    })
}

/// As the published files give them.
fn global_heads(config: &ConfigJson, usual: Heads, keys_are_values: bool) -> Result<Heads> {
    const KV_KEY: &str = "num_global_key_value_heads";
    let kv = if keys_are_values { config.count(KV_KEY, Some(usual.kv))? } else { usual.kv };
    if !usual.queries.is_multiple_of(kv) {
        return Err(config.error(KV_KEY, "must divide `num_attention_heads`"));
    }
    Ok(Heads { kv, size: head_size(config, "global_head_dim", 512)?, ..usual })
}

/// As transformers now saves them: by the layer's index. All layers of a kind must agree.
fn overridden_heads(overrides: &ConfigJson, usual: Heads, sliding: &[bool], slides: bool) -> Result<Heads> {
    let mut by_layer = vec![usual; sliding.len()];
    for key in overrides.values.keys() {
        let index = key.parse().ok().filter(|&index: &usize| index < sliding.len());
        let index = index.ok_or_else(|| overrides.error(key, "is not the index of a layer"))?;
        let layer = overrides.section_or_empty(key)?;
        if let Some(other) = layer.values.keys().find(|key| *key != "head_dim" && *key != "num_key_value_heads") {
            return Err(layer.error(other, "is not supported for a single layer"));
        }
        by_layer[index] = heads(&layer, usual)?;
    }
    let mut of_kind = (0..sliding.len()).filter(|&index| sliding[index] == slides);
    let common = of_kind.next().map_or(usual, |index| by_layer[index]);
    match of_kind.find(|&index| by_layer[index] != common) {
        Some(index) => Err(overrides.error(&index.to_string(), "must have the heads of the other layers of its type")),
        None => Ok(common),
    }
}

fn add_attention(config: &ConfigJson, builder: &mut Builder, kind: &mut Kind, is_shared: bool) -> Result<Attention> {
    builder.heads = kind.heads;
    if !is_shared {
        kind.place = Some(builder.add_pool_layer());
    }
    let no_source = || config.error("num_kv_shared_layers", "leaves a type of layer with no keys and values to share");
    let place = kind.place.ok_or_else(no_source)?;

    let has_bias = config.flag("attention_bias")?;
    let projected = if is_shared { Projected::Queries } else { kind.projected };
    let mut qkv = builder.qkv().with_bias(has_bias);
    qkv.modules.truncate(match projected {
        Projected::QueriesKeysValues => 3,
        Projected::QueriesKeys => 2,
        Projected::Queries => 1,
    });
    let mut attention = Attention {
        projected,
        value_norm: (!is_shared).then(|| builder.add_any_norm(builder.norm(None, kind.heads.size))),
        rotary: kind.rotary,
        score_divisor: 1.0,
        window: kind.window,
        ..builder.add_attention_from(qkv, place, has_bias)
    };
    builder.add_head_norms(&mut attention);
    Ok(attention)
}

fn add_experts(config: &ConfigJson, builder: &mut Builder, dense: Mlp) -> Result<FeedForward> {
    let hidden = builder.decoder.hidden;
    let count = config.count_up_to("num_experts", None, MOST_EXPERTS)?;
    let width = config.count("moe_intermediate_size", None)?;
    let rule = Rule {
        expert_scales: Some(builder.add_vector("router.per_expert_scale", count)),
        ..Rule::softmax(config.count_up_to("top_k_experts", None, count)?)
    };
    let router = builder.linear(hidden, [("router.proj", count)]);
    let router_norm = builder.norm(Some(builder.name("router.scale")), hidden);
    Ok(FeedForward::NormalizedSum {
        dense,
        after_dense: builder.add_norm("post_feedforward_layernorm_1", hidden),
        router_norm: builder.add_any_norm(Norm { scale: (hidden as f32).sqrt().recip(), ..router_norm }),
        routed: builder.add_listed_experts(router, rule, "experts", MLP_MODULES, width),
        routed_norms: ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"]
            .map(|module| builder.add_norm(module, hidden)),
    })
}

fn add_layer_inputs(config: &ConfigJson, builder: &mut Builder, prefix: &str) -> Result<Option<LayerInputs>> {
    const WIDTH_KEY: &str = "hidden_size_per_layer_input";
    const ROWS_KEY: &str = "vocab_size_per_layer_input";
    if config.get::<usize>(WIDTH_KEY)?.unwrap_or(0) == 0 {
        return Ok(None);
    }
    let (width, rows) = (config.count_up_to(WIDTH_KEY, None, 1 << 12)?, config.count(ROWS_KEY, Some(262_144))?);
    if rows < builder.decoder.vocabulary {
        return Err(config.error(ROWS_KEY, "must be at least `vocab_size`"));
    }
    let all = width * builder.layers().len();
    let projection = Linear::new(builder.decoder.hidden, [(format!("{prefix}.per_layer_model_projection"), all)]);
    let norm = builder.norm(Some(format!("{prefix}.per_layer_projection_norm.weight")), width);
    Ok(Some(LayerInputs {
        width,
        table: Linear::new(all, [(format!("{prefix}.embed_tokens_per_layer"), rows)]),
        projection: builder.add_linear(projection),
        norm: builder.add_any_norm(norm),
    }))
}

fn add_input_gate(builder: &mut Builder) -> Option<InputGate> {
    let (hidden, width) = (builder.decoder.hidden, builder.decoder.layer_inputs.as_ref()?.width);
    Some(InputGate {
        gate: builder.add_linear(builder.linear(hidden, [("per_layer_input_gate", width)])),
        down: builder.add_linear(builder.linear(width, [("per_layer_projection", hidden)])),
        norm: builder.add_norm("post_per_layer_input_norm", hidden),
    })
}
