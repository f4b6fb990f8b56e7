//! Mistral, with one sliding window for all layers or none.

use kvlodge_checkpoint::{ConfigJson, Result};

use super::builder::{Builder, Defaults, layer_types, sliding_window};
use crate::decoder::{Attention, Decoder, FeedForward, Mixer};

const DEFAULTS: Defaults =
    Defaults { vocabulary: 32_000, intermediate: 14_336, max_context: 131_072, kv_heads: Some(8), head_size: None };

pub(super) fn describe(config: &ConfigJson) -> Result<Decoder> {
    let mut builder = Builder::new(config, "model", &DEFAULTS)?;
    let window = sliding_window(config)?;
    if window.is_some() {
        layer_types(config, builder.layers().len(), &["sliding_attention"])?;
    }
    for _ in builder.layers() {
        let attention = Attention { window: window.unwrap_or(usize::MAX), ..builder.add_attention(false, false) };
        let mlp = builder.add_mlp(false);
        builder.push_layer(Mixer::Attention(attention), FeedForward::Dense(mlp));
    }
    Ok(builder.decoder)
}
