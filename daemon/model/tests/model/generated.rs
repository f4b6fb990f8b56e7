//! The small models and adapters of `generate.py`, made again from their tensors' names.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::sync::LazyLock;

use candle_core::{Device, Tensor};
use kvlodge_backend::Token;
use kvlodge_tests::seeded_values;
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

#[derive(Deserialize)]
pub struct References {
    pub tokens: Vec<Token>,
    pub positions: Vec<usize>,
    pub models: BTreeMap<String, Case>,
    /// For the model `llama`.
    pub adapters: BTreeMap<String, Case>,
    /// For the model `granitemoehybrid`.
    pub granite_adapter: Case,
    /// By the model that each is for, with changes to that model's configuration.
    pub family_adapters: BTreeMap<String, (Value, Case)>,
    /// The model `phi3`, with the factors for its short context.
    pub short_context: Case,
    /// Configurations, each with its context, its bytes a token and its parameters.
    pub full_size: BTreeMap<String, (Value, [u64; 3])>,
}

#[derive(Clone, Deserialize)]
pub struct Case {
    pub config: Value,
    pub tensors: BTreeMap<String, Vec<usize>>,
    /// They multiply the tensors whose names hold their keys.
    #[serde(default)]
    pub factors: BTreeMap<String, f32>,
    /// Of routers, chosen so that no choice of experts is close.
    #[serde(default)]
    pub seeds: BTreeMap<String, u32>,
    /// The first position and the count of rows that do not come from tokens.
    pub image: Option<[usize; 2]>,
    /// The log-probability of the token after each of the positions.
    pub expected: Vec<f32>,
    /// How far the reference itself strays, at any position, when it computes in bf16.
    pub bf16_error: f32,
}

pub static REFERENCES: LazyLock<References> = LazyLock::new(|| {
    serde_json::from_slice(&fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/model/references.json")).unwrap())
        .unwrap()
});

pub fn seeded(name: &str, len: usize) -> Vec<f32> {
    let is_gain = ["norm", "layer_scalar", "router.scale", "per_expert_scale"].iter().any(|gain| name.contains(gain));
    let shaped = |value: f32| if is_gain { (value * 16.0).floor() / 32.0 + 1.0 } else { value / 4.0 };
    seeded_values(name, len).into_iter().map(shaped).collect()
}

impl Case {
    pub fn values(&self) -> HashMap<String, Tensor> {
        let tensor = |(name, shape): (&String, &Vec<usize>)| {
            let seed = self.seeds.get(name).map_or(name.clone(), |seed| format!("{name}{seed}"));
            let factors = self.factors.iter().filter(|(part, _)| name.contains(*part));
            let factor: f32 = factors.map(|(_, factor)| factor).product();
            let values = seeded(&seed, shape.iter().product()).into_iter().map(|value| value * factor).collect();
            (name.clone(), Tensor::from_vec(values, &shape[..], &Device::Cpu).unwrap())
        };
        self.tensors.iter().map(tensor).collect()
    }

    /// Sets some keys of the configuration.
    pub fn with(&self, changes: Value) -> Self {
        let mut case = self.clone();
        case.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        case
    }

    pub fn as_model(&self) -> TempDir {
        self.write(["config.json", "model.safetensors"])
    }

    pub fn as_adapter(&self) -> TempDir {
        self.write(kvlodge_model::ADAPTER_FILES)
    }

    fn write(&self, [config, weights]: [&str; 2]) -> TempDir {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join(config), self.config.to_string()).unwrap();
        candle_core::safetensors::save(&self.values(), folder.path().join(weights)).unwrap();
        folder
    }
}
