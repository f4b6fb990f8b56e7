//! Phi-3 and Phi-4: Llama with fused modules.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::builder::{Builder, common_window};
use crate::decoder::{Attention, Decoder, FeedForward, Mixer, Mlp};

pub(super) fn describe(config: &ConfigJson) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
    }));
    let mut builder = Builder::with_partial_rotation(config, "model")?;
    let window = common_window(config, builder.layers().len())?;
    for _ in builder.layers() {
        let qkv = builder.linear(builder.decoder.hidden, [("self_attn.qkv_proj", builder.heads.width())]);
        let place = builder.add_pool_layer();
        let attention = Attention { window, ..builder.add_attention_from(qkv, place, false) };
        let linears = builder.fused_mlp(["mlp.gate_up_proj", "mlp.down_proj"], builder.intermediate);
        let [gate_up, down] = linears.map(|linear| builder.add_linear(linear));
        builder.push_layer(Mixer::Attention(attention), FeedForward::Dense(Mlp { gate_up, down }));
    }
    Ok(builder.decoder)
}
