//! PEFT adapters of generated weights.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::weights::{Sizes, write_tensors};

const RANK: usize = 4;

/// Writes into `folder` a LoRA adapter of rank 4 on all seven projections of the Llama model in `model`. Each seed
/// changes the model's answers in another way. With `invocation` it is an activated LoRA.
pub fn write_adapter(folder: &Path, model: &Path, seed: u64, invocation: Option<&[u32]>) {
    let (sizes, mut tensors) = (Sizes::of(model), Vec::new());
    for layer in 0..sizes.layers {
        for (module, outputs, inputs) in sizes.projections() {
            let name = |half| format!("base_model.model.model.layers.{layer}.{module}.lora_{half}.weight");
            tensors.extend([(name("A"), vec![RANK, inputs]), (name("B"), vec![outputs, RANK])]);
        }
    }
    let settings = json!({
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": 2 * RANK,
        "target_modules": sizes.projections().map(|(module, ..)| module), "alora_invocation_tokens": invocation,
    });
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("adapter_config.json"), settings.to_string()).unwrap();
    write_tensors(&folder.join("adapter_model.safetensors"), seed, tensors);
}
