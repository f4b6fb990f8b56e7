//! The decoder of SmolVLM and Idefics3.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::llama;
use crate::decoder::Decoder;

pub(super) fn describe(config: &ConfigJson) -> Result<Decoder> {
    let mut text = config.section_or_empty("text_config")?;
    // transformers has this default only where the whole section is left out.
    if config.section("text_config")?.is_none() {
        text.values.insert("rms_norm_eps".into(), json!(1e-5));
    }
    text.allow_only("model_type", &[json!("llama")])?;
    let is_tied = config.flag("tie_word_embeddings")?;
    Ok(Decoder { is_tied, ..llama::describe_under(&text, "model.text_model")? })
}
