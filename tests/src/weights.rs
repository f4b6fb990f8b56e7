//! Weights that follow from their names, and the sizes of a Llama model.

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

/// A safetensors file of small values, or of values near 1 for a norm. A recurrent state decays slowly.
pub(crate) fn write_tensors(file: &Path, seed: u64, tensors: impl IntoIterator<Item = (String, Vec<usize>)>) {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, shape) in tensors {
        let middle = if name.ends_with("A_log") { -5.0 } else { f32::from(name.contains("norm")) };
        let start = data.len();
        for value in seeded_values(&format!("{seed} {name}"), shape.iter().product()) {
            data.extend_from_slice(&(middle + value / 8.0).to_le_bytes());
        }
        header.insert(name, json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]}));
    }
    let header = Value::from(header).to_string();
    fs::write(file, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()).unwrap();
}

pub(crate) struct Sizes {
    pub layers: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    intermediate: usize,
    /// Of one position's keys in one layer.
    keys: usize,
    attention_layers: usize,
}

impl Sizes {
    pub fn of(model: &Path) -> Self {
        let config: Value = serde_json::from_slice(&fs::read(model.join("config.json")).unwrap()).unwrap();
        let size = |key: &str| config[key].as_u64().unwrap_or_else(|| panic!("the model has no {key}")) as usize;
        let interval = config["full_attention_interval"].as_u64().unwrap_or(1) as usize;
        Self {
            attention_layers: size("num_hidden_layers") / interval,
            layers: size("num_hidden_layers"),
            hidden: size("hidden_size"),
            vocabulary: size("vocab_size"),
            intermediate: size("intermediate_size"),
            keys: size("hidden_size") / size("num_attention_heads") * size("num_key_value_heads"),
        }
    }

    /// Each module of a layer, with its outputs and inputs.
    pub fn projections(&self) -> [(&'static str, usize, usize); 7] {
        let Self { hidden, intermediate, keys, .. } = *self;
        [
            ("self_attn.q_proj", hidden, hidden),
            ("self_attn.k_proj", keys, hidden),
            ("self_attn.v_proj", keys, hidden),
            ("self_attn.o_proj", hidden, hidden),
            ("mlp.gate_proj", intermediate, hidden),
            ("mlp.up_proj", intermediate, hidden),
            ("mlp.down_proj", hidden, intermediate),
        ]
    }

    /// Keys and values of sixteen tokens, at two bytes each.
    pub fn block_bytes(&self) -> u64 {
        (2 * 16 * 2 * self.attention_layers * self.keys) as u64
    }
}
