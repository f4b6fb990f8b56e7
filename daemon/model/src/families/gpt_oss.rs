//! gpt-oss: attention sinks, a window in every other layer, and experts with biases and clamped gates.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::builder::{Builder, expert_counts, sliding_layers, sliding_window};
use crate::decoder::{Activation, Attention, Decoder, Experts, ExpertsLayout, FeedForward, Mixer, Rule};

pub(super) fn describe(config: &ConfigJson) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "attention_bias": true, "sliding_window": 128,
        "num_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096,
        },
    }));
    let mut builder = Builder::new(config, "model")?;
    builder.decoder.activation = Activation::Clamped {
        alpha: config.positive("swiglu_alpha", Some(1.702))?,
        limit: config.positive("swiglu_limit", Some(7.0))?,
    };
    let (count, top_k) = expert_counts(config, "num_experts")?;
    let (has_bias, window) = (config.flag("attention_bias")?, sliding_window(config)?);

    for slides in sliding_layers(config, builder.layers().len(), |layer| layer.is_multiple_of(2))? {
        let attention = Attention {
            window: if slides { window } else { usize::MAX },
            sinks: Some(builder.add_vector("self_attn.sinks", builder.heads.queries)),
            ..builder.add_attention(has_bias, has_bias)
        };
        let [gate_up, down] =
            builder.fused_mlp(["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], builder.intermediate);
        let routed = builder.add_experts(Experts {
            count,
            router: builder.linear(builder.decoder.hidden, [("mlp.router", count)]).with_bias(true),
            rule: Rule::softmax(top_k),
            gate_up: gate_up.with_bias(true),
            down: down.with_bias(true),
            layout: ExpertsLayout::Interleaved,
        });
        builder.push_layer(Mixer::Attention(attention), FeedForward::Experts { routed, shared: None });
    }
    Ok(builder.decoder)
}
