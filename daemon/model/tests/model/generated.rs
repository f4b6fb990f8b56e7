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
}

#[derive(Clone, Deserialize)]
pub struct Case {
    pub config: Value,
    pub tensors: BTreeMap<String, Vec<usize>>,
    /// The first position and the count of rows that do not come from tokens.
    pub image: Option<[usize; 2]>,
    /// The log-probability of the token after each of the positions.
    pub expected: Vec<f32>,
    /// How far the reference itself strays, at any position, when it computes in bf16.
    pub bf16_error: f32,
}

pub static REFERENCES: LazyLock<References> =
    LazyLock::new(|| serde_json::from_str(include_str!("references.json")).unwrap());

pub fn seeded(name: &str, len: usize) -> Vec<f32> {
    let shaped = |value: f32| if name.contains("norm") { (value * 16.0).floor() / 32.0 + 1.0 } else { value / 4.0 };
    seeded_values(name, len).into_iter().map(shaped).collect()
}

impl Case {
    pub fn values(&self) -> HashMap<String, Tensor> {
        let tensor = |(name, shape): (&String, &Vec<usize>)| {
            (name.clone(), Tensor::from_vec(seeded(name, shape.iter().product()), &shape[..], &Device::Cpu).unwrap())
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
