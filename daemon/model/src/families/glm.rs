//! GLM-4.5 and its successors: dense first layers, and then experts beside a shared MLP.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::builder::{Builder, MLP_MODULES, expert_counts, sigmoid_rule};
use crate::decoder::{Decoder, FeedForward, Mixer, Rule};

pub(super) fn describe(config: &ConfigJson) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 151_552, "intermediate_size": 10_944, "num_hidden_layers": 46, "num_attention_heads": 96,
        "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5, "n_routed_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": true,
    }));
    let mut builder = Builder::with_partial_rotation(config, "model")?;
    // With all groups of experts chosen, they make no difference.
    config.allow_only("n_group", &[json!(config.count("topk_group", Some(1))?)])?;
    let (count, top_k) = expert_counts(config, "n_routed_experts")?;
    let rule = sigmoid_rule(config, top_k)?;
    let width = config.count("moe_intermediate_size", Some(1408))?;
    let shared_width = width * config.count_up_to("n_shared_experts", Some(1), 256)?;
    let dense_layers: usize = config.get("first_k_dense_replace")?.unwrap_or(1);

    for layer in builder.layers() {
        let mut attention = builder.add_attention(config.flag("attention_bias")?, false);
        if config.flag("use_qk_norm")? {
            builder.add_head_norms(&mut attention);
        }
        let feed_forward = if layer < dense_layers {
            FeedForward::Dense(builder.add_mlp(false))
        } else {
            let router = builder.linear(builder.decoder.hidden, [("mlp.gate", count)]);
            let selection_bias = Some(builder.add_vector("mlp.gate.e_score_correction_bias", count));
            let rule = Rule { selection_bias, ..rule };
            FeedForward::Experts {
                routed: builder.add_listed_experts(router, rule, "mlp.experts", MLP_MODULES, width),
                shared: Some(builder.add_mlp_under("mlp.shared_experts", shared_width, false)),
            }
        };
        builder.push_layer(Mixer::Attention(attention), feed_forward);
    }
    Ok(builder.decoder)
}
