//! Weights that follow from their names, and PEFT adapters made of them.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

/// Values from -1 to 1 that are exact in bf16 and f16. The generator of the model crate's references makes the same.
pub fn seeded_values(seed: &str, len: usize) -> Vec<f32> {
    const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
    let seed = seed.bytes().fold(0u64, |state, byte| (state ^ u64::from(byte)).wrapping_mul(MIXER));
    let value = |index: u64| {
        let mixed = (seed ^ index).wrapping_mul(MIXER);
        f32::from(((mixed ^ (mixed >> 32)).wrapping_mul(MIXER) >> 56) as i8) / 128.0
    };
    (0..len as u64).map(value).collect()
}

/// Writes into `folder` a LoRA adapter of rank 4 on all seven projections of the Llama model in `model`. Each seed
/// changes the model's answers in another way. With `invocation` it is an activated LoRA.
pub fn write_adapter(folder: &Path, model: &Path, seed: u64, invocation: Option<&[u32]>) {
    const RANK: usize = 4;
    let config: Value = serde_json::from_slice(&fs::read(model.join("config.json")).unwrap()).unwrap();
    let size = |key: &str| config[key].as_u64().unwrap_or_else(|| panic!("the model has no {key}")) as usize;
    let (hidden, intermediate) = (size("hidden_size"), size("intermediate_size"));
    let kv = hidden / size("num_attention_heads") * size("num_key_value_heads");
    let projections = [
        ("self_attn.q_proj", hidden, hidden),
        ("self_attn.k_proj", kv, hidden),
        ("self_attn.v_proj", kv, hidden),
        ("self_attn.o_proj", hidden, hidden),
        ("mlp.gate_proj", intermediate, hidden),
        ("mlp.up_proj", intermediate, hidden),
        ("mlp.down_proj", hidden, intermediate),
    ];

    let (mut header, mut data) = (Map::new(), Vec::new());
    for layer in 0..size("num_hidden_layers") {
        for (module, outputs, inputs) in projections {
            for (half, shape) in [("A", [RANK, inputs]), ("B", [outputs, RANK])] {
                let name = format!("base_model.model.model.layers.{layer}.{module}.lora_{half}.weight");
                let start = data.len();
                for value in seeded_values(&format!("{seed} {name}"), shape[0] * shape[1]) {
                    data.extend_from_slice(&(value / 8.0).to_le_bytes());
                }
                header.insert(name, json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]}));
            }
        }
    }
    let header = Value::from(header).to_string();
    let settings = json!({
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": 2 * RANK,
        "target_modules": projections.map(|(module, ..)| module), "alora_invocation_tokens": invocation,
    });
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("adapter_config.json"), settings.to_string()).unwrap();
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    fs::write(folder.join("adapter_model.safetensors"), file).unwrap();
}
