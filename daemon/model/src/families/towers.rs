//! The decoder of a checkpoint whose vision and audio towers are not loaded.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use crate::decoder::Decoder;

/// The modules that only an image or a sound goes through.
const MODULES: [&str; 6] =
    ["audio_tower", "embed_audio", "embed_vision", "multi_modal_projector", "vision_tower", "visual"];

pub(crate) fn is_in_unloaded_tower(tensor: &str) -> bool {
    tensor.split('.').any(|module| MODULES.contains(&module))
}

/// `describe` is given `text_config`, which must be of one of `types`, and the start of its tensors' names.
pub(super) fn text_only(
    config: &ConfigJson,
    types: &[&str],
    describe: impl FnOnce(&ConfigJson, &'static str) -> Result<Decoder>,
) -> Result<Decoder> {
    let text = config.section("text_config")?.ok_or_else(|| config.error("text_config", "is missing"))?;
    text.allow_only("model_type", &types.iter().map(|name| json!(name)).collect::<Vec<_>>())?;
    Ok(Decoder {
        is_tied: config.get("tie_word_embeddings")?.unwrap_or(true),
        // Gemma 3 and Mistral 3 are published under the names of transformers 4.51.
        aliases: &[("model.language_model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")],
        ..describe(&text, "model.language_model")?
    })
}
