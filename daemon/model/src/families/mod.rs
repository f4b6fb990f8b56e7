//! Each family turns a `config.json` into a [`Decoder`].

mod builder;
mod granite;
mod idefics3;
mod llama;
mod mistral;
mod qwen;
mod rotary;

use kvlodge_checkpoint::{ConfigJson, Result};

use crate::decoder::Decoder;

type Family = fn(&ConfigJson) -> Result<Decoder>;

/// By `model_type`.
const FAMILIES: [(&str, Family); 8] = [
    ("granite", granite::dense),
    ("granitemoe", granite::with_experts),
    ("granitemoehybrid", granite::hybrid),
    ("idefics3", idefics3::describe),
    ("llama", llama::describe),
    ("mistral", mistral::describe),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
];

pub(crate) fn describe(config: &ConfigJson) -> Result<Decoder> {
    let model_type: String = config.require("model_type")?;
    let Some((_, family)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let names = FAMILIES.map(|(name, _)| name).join(", ");
        let problem = format!("is {model_type:?}, an architecture that is not supported (these are: {names})");
        return Err(config.error("model_type", &problem));
    };
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    let generates = |class: &String| class.ends_with("ForCausalLM") || class.ends_with("ForConditionalGeneration");
    if !classes.is_empty() && !classes.iter().any(generates) {
        return Err(config.error("architectures", &format!("is {classes:?}, which does not generate text")));
    }
    family(config)
}
