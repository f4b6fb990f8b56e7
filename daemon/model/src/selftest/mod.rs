//! Proves the processor or the GPU at hand, on generated weights.

mod cpu;
mod gpu;
mod gpu_models;
mod gpu_speed;
mod threads;

use std::sync::Arc;

use kvlodge_backend::{Adapter, Backend, Run, Token};
use kvlodge_checkpoint::{Checkpoint, ConfigJson, Generated};
use serde_json::{Value, json};

pub use self::cpu::{CpuCheck, cpu_checks};
pub use self::gpu::{GpuCheck, GpuSelftest, Outcome, gpu_benchmarks, gpu_checks};
pub use self::threads::{StepRates, ThreadsSelftest};
use crate::config::Config;
use crate::decoder::LinearId;
use crate::error::Result;
use crate::load::AdapterLoader;
use crate::lora::{Target, Update};

const BLOCK_SIZE: usize = 16;
const TOKENS: usize = 192;
/// The last tokens, whose logits are compared and which are also run one at a time.
const DECODED: usize = 24;
const TOLERANCE: f32 = 0.015;
/// No model here has fewer tokens.
const VOCABULARY: usize = 2048;

fn config(model: Value) -> Result<Config> {
    Config::parse(&ConfigJson::from(model), &ConfigJson::default())
}

fn small_model() -> Result<Config> {
    config(json!({
        "model_type": "qwen2", "vocab_size": VOCABULARY, "hidden_size": 512, "intermediate_size": 1376,
        "num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 2,
    }))
}

/// By a short name, a small model of each recurrent mixer.
fn recurrent_models() -> Result<[(&'static str, Config); 3]> {
    let small = |own: Value| {
        let sizes = json!({
            "vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
        });
        Config::parse(&ConfigJson::from(own).with_defaults(sizes), &ConfigJson::default())
    };
    let delta_net = json!({
        "model_type": "qwen3_5_text", "full_attention_interval": 2, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
    });
    let mamba = json!({
        "model_type": "nemotron_h", "hybrid_override_pattern": "M*-", "mamba_num_heads": 2, "n_groups": 1,
        "ssm_state_size": 64,
    });
    let convolution = json!({"model_type": "lfm2", "full_attn_idxs": [1]});
    Ok([("deltanet", small(delta_net)?), ("mamba2", small(mamba)?), ("conv", small(convolution)?)])
}

/// Every row takes all experts, since rounding could tip a choice among them.
fn small_experts() -> Result<Config> {
    config(json!({
        "model_type": "granitemoe", "vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 128,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_local_experts": 3, "num_experts_per_tok": 3,
        "embedding_multiplier": 3, "attention_multiplier": 0.25, "residual_multiplier": 0.5, "logits_scaling": 2,
    }))
}

/// The emulator gets a toy with heads of the same size.
fn llama_8b(layers: usize, is_emulated: bool) -> Result<Config> {
    if is_emulated {
        return config(json!({
            "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 512, "intermediate_size": 512,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1,
        }));
    }
    config(json!({
        "model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336,
        "num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 500_000,
    }))
}

/// One of many that differ, on every module.
fn adapter(config: &Config, loader: &AdapterLoader, number: usize, rank: usize) -> Result<Arc<Adapter>> {
    let mut updates = Vec::new();
    for (index, linear) in config.decoder.linears.iter().enumerate() {
        for module in 0..linear.modules.len() {
            let target = Target { linear: LinearId(index), module, rank, scale: 1.0 };
            let values = |half: &str, shape: [usize; 2]| {
                Generated.tensor(&format!("{number} {index} {module} {half}"), &shape)?.floats()
            };
            let [down, up] = target.shapes(&config.decoder);
            updates.push(Update { target, down: values("down", down)?, up: values("up", up)? });
        }
    }
    Ok(Arc::new(Adapter { digest: [0; 32], invocation: None, weights: loader.weights(&updates)? }))
}

/// Over the length of the reference.
fn distance(got: &[f32], reference: &[f32]) -> f32 {
    let squares: f32 = got.iter().zip(reference).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / reference.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

fn run(start: usize, end: usize, logit_rows: usize) -> Run {
    let tokens = (start..end).map(|position| (position * position * 31 % VOCABULARY) as Token).collect();
    Run { tokens, start, blocks: (0..(TOKENS / BLOCK_SIZE) as u32).rev().collect(), logit_rows, ..Run::default() }
}

/// Any state is in the blocks after those of [`run`].
fn logits(backend: &mut dyn Backend, mut run: Run) -> Result<Vec<f32>> {
    run.states.state = ((TOKENS / BLOCK_SIZE) as u32..).take(backend.states().state_blocks).collect();
    let mut all = Vec::new();
    backend.forward(&[run], &mut |_, _, row| all.extend(row))?;
    Ok(all)
}
