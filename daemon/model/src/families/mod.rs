//! Each family turns a `config.json` into a [`Decoder`].

mod builder;
mod gemma3;
mod gemma4;
mod glm;
mod gpt_oss;
mod granite;
mod hybrid;
mod idefics3;
mod lfm2;
mod llama;
mod mistral;
mod nemotron;
mod phi3;
mod qwen;
mod qwen3_5;
mod rotary;
mod towers;

use kvlodge_checkpoint::{ConfigJson, Result};

pub(crate) use self::towers::is_in_unloaded_tower;
use crate::decoder::Decoder;

type Family = fn(&ConfigJson) -> Result<Decoder>;

/// By `model_type`.
const FAMILIES: [(&str, Family); 27] = [
    ("gemma3", gemma3::with_tower),
    ("gemma3_text", gemma3::text),
    ("gemma4", gemma4::with_towers),
    ("gemma4_text", gemma4::text),
    ("glm4_moe", glm::describe),
    ("gpt_oss", gpt_oss::describe),
    ("granite", granite::dense),
    ("granitemoe", granite::with_experts),
    ("granitemoehybrid", granite::hybrid),
    ("idefics3", idefics3::describe),
    ("lfm2", lfm2::dense),
    ("lfm2_moe", lfm2::with_experts),
    ("llama", llama::describe),
    ("ministral3", mistral::ministral3),
    ("mistral", mistral::mistral),
    ("mistral3", mistral::mistral3),
    ("mixtral", mistral::mixtral),
    ("nemotron_h", nemotron::describe),
    ("phi3", phi3::describe),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_5", qwen3_5::dense_with_tower),
    ("qwen3_5_moe", qwen3_5::experts_with_tower),
    ("qwen3_5_moe_text", qwen3_5::experts_text),
    ("qwen3_5_text", qwen3_5::dense_text),
    ("qwen3_moe", qwen::qwen3_moe),
    ("qwen3_next", qwen3_5::next),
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
    let decoder = family(config)?;
    // A block is sized by its keys and values.
    if decoder.attentions().next().is_none() {
        return Err(config.error("layer_types", "gives no layer of attention, and at least one is needed"));
    }
    Ok(decoder)
}
