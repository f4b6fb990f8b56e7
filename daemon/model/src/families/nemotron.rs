//! Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without rotation, an MLP and experts.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::builder::{Builder, FULL, expert_counts, sigmoid_rule};
use super::hybrid::{self, MAMBA, Mamba};
use crate::decoder::{Activation, Decoder, Experts, ExpertsLayout, FeedForward, Linear, Mixer, Mlp, Rotary, Rule};

/// Every kind of layer is a module of this name.
const PARENT: &str = "mixer";

#[derive(Clone, Copy)]
enum Kind {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

pub(super) fn describe(config: &ConfigJson) -> Result<Decoder> {
    let kinds = kinds(config)?;
    let mut config = config.with_defaults(json!({
        "vocab_size": 131_072, "intermediate_size": 21_504, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 4096, "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64,
        "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true, "n_routed_experts": 8, "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688, "norm_topk_prob": true,
    }));
    config.values.insert("rms_norm_eps".into(), json!(config.positive("layer_norm_epsilon", Some(1e-5))?));
    config.values.insert("num_hidden_layers".into(), json!(kinds.len()));
    config.allow_only("mlp_hidden_act", &[json!("relu2")])?;
    config.allow_only("sliding_window", &[])?;
    let (mut builder, mamba) = (builder(&config)?, mamba(&config)?);

    for kind in kinds {
        let mixer = match kind {
            Kind::Mamba => mamba.add(&mut builder, PARENT),
            Kind::Attention => Mixer::Attention(builder.add_attention(false, false)),
            Kind::Mlp | Kind::Experts => Mixer::None,
        };
        let feed_forward = match kind {
            Kind::Mlp => FeedForward::Dense(add_mlp(&config, &mut builder, PARENT, "intermediate_size")?),
            Kind::Experts => add_experts(&config, &mut builder)?,
            Kind::Mamba | Kind::Attention => FeedForward::None,
        };
        let norm = builder.add_norm("norm", builder.decoder.hidden);
        builder.push_layer_with([norm; 2], mixer, feed_forward);
    }
    Ok(builder.decoder)
}

fn builder(config: &ConfigJson) -> Result<Builder> {
    let mut builder = Builder::without_rotary(config, "backbone")?;
    builder.attention_modules = ["mixer.q_proj", "mixer.k_proj", "mixer.v_proj", "mixer.o_proj"];
    let decoder = &mut builder.decoder;
    decoder.activation = Activation::SquaredRelu;
    decoder.aliases = &[("backbone.", "model.")];
    decoder.embedding.modules[0].name = "backbone.embeddings".into();
    decoder.norms[decoder.final_norm.0].tensor = Some("backbone.norm_f.weight".into());
    decoder.rotaries.push(Rotary::new(vec![0.0; builder.heads.size / 2]));
    Ok(builder)
}

fn kinds(config: &ConfigJson) -> Result<Vec<Kind>> {
    const PATTERN: &str = "hybrid_override_pattern";
    let kind = |key: &str, name: &str| match name {
        _ if name == "M" || MAMBA.contains(&name) => Ok(Kind::Mamba),
        "*" | "attention" | FULL => Ok(Kind::Attention),
        "-" | "mlp" => Ok(Kind::Mlp),
        "E" | "moe" => Ok(Kind::Experts),
        _ => Err(config.error(key, &format!("has {name:?}, which is not supported"))),
    };
    for key in ["layer_types", "layers_block_type"] {
        if let Some(names) = config.get::<Vec<String>>(key)? {
            return names.iter().map(|name| kind(key, name)).collect();
        }
    }
    let pattern = config.get::<String>(PATTERN)?.unwrap_or_else(|| "ME*-".into());
    pattern.chars().map(|letter| kind(PATTERN, &letter.to_string())).collect()
}

fn mamba(config: &ConfigJson) -> Result<Mamba> {
    // The first models have other names for some keys, and those win.
    let key = |older, newer| if config.values.contains_key(older) { older } else { newer };
    config.allow_only("mamba_hidden_act", &[json!("silu"), json!("swish")])?;
    hybrid::refuse_step_limit(config, key("mamba_dt_limit", "time_step_limit"))?;
    let head_keys = [key("mamba_n_groups", "n_groups"), "mamba_num_heads", "ssm_state_size", "mamba_head_dim"];
    Ok(Mamba {
        heads: hybrid::state_heads(config, head_keys)?,
        taps: hybrid::taps(config, key("mamba_d_conv", "conv_kernel"))?,
        has_bias: config.flag("use_bias")?,
        has_convolution_bias: config.flag(key("mamba_conv_bias", "use_conv_bias"))?,
    })
}

/// The two products of an MLP with no gate. `name` gives a module's whole name.
fn products(hidden: usize, width: usize, name: impl Fn(&str) -> String) -> [Linear; 2] {
    [Linear::new(hidden, [(name("up_proj"), width)]), Linear::new(width, [(name("down_proj"), hidden)])]
}

fn add_mlp(config: &ConfigJson, builder: &mut Builder, parent: &str, width_key: &str) -> Result<Mlp> {
    let (width, has_bias) = (config.count(width_key, None)?, config.flag("mlp_bias")?);
    let products = products(builder.decoder.hidden, width, |module| builder.name(&format!("{parent}.{module}")));
    let [gate_up, down] = products.map(|linear| builder.add_linear(linear.with_bias(has_bias)));
    Ok(Mlp { gate_up, down })
}

fn add_experts(config: &ConfigJson, builder: &mut Builder) -> Result<FeedForward> {
    config.allow_only("moe_latent_size", &[])?;
    // With all groups of experts chosen, they make no difference.
    config.allow_only("n_group", &[json!(config.count("topk_group", Some(1))?)])?;
    let (count, top_k) = expert_counts(config, "n_routed_experts")?;
    let selection_bias = Some(builder.add_vector("mixer.gate.e_score_correction_bias", count));
    let [gate_up, down] = products(builder.decoder.hidden, config.count("moe_intermediate_size", None)?, str::to_owned);
    let routed = builder.add_experts(Experts {
        count,
        router: builder.linear(builder.decoder.hidden, [("mixer.gate", count)]),
        rule: Rule { selection_bias, ..sigmoid_rule(config, top_k)? },
        gate_up,
        down,
        layout: ExpertsLayout::Listed { parent: builder.name("mixer.experts") },
    });
    let shared = add_mlp(config, builder, "mixer.shared_experts", "moe_shared_expert_intermediate_size")?;
    Ok(FeedForward::Experts { routed, shared: Some(shared) })
}
