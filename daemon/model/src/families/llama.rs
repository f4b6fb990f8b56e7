//! Llama, and SmolLM2.

use kvlodge_checkpoint::{ConfigJson, Result};

use super::builder::Builder;
use crate::decoder::{Decoder, FeedForward, Mixer};

pub(super) fn describe(config: &ConfigJson) -> Result<Decoder> {
    describe_under(config, "model")
}

/// With another start to the names of its tensors, as a part of a larger model.
pub(super) fn describe_under(config: &ConfigJson, prefix: &'static str) -> Result<Decoder> {
    let mut builder = Builder::new(config, prefix)?;
    let (has_attention_bias, has_mlp_bias) = (config.flag("attention_bias")?, config.flag("mlp_bias")?);
    for _ in builder.layers() {
        let attention = builder.add_attention(has_attention_bias, has_attention_bias);
        let mlp = builder.add_mlp(has_mlp_bias);
        builder.push_layer(Mixer::Attention(attention), FeedForward::Dense(mlp));
    }
    Ok(builder.decoder)
}
