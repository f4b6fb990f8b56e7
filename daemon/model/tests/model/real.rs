//! SmolLM2-135M-Instruct against candle-transformers' Llama in float32.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use kvlodge_backend::{Run, Token};
use kvlodge_model::{Kernels, Model, Options, Quantization};

use crate::common::{
    BLOCK_SIZE, adapted, distance, gpu_options, kernel_sets, load, load_on_gpu, log_probabilities, log_softmax,
    options, whole,
};

pub const TEXT: &str = include_str!("text.txt");
/// The oracle takes this many tokens as a prompt, and then a few more one at a time.
const PROMPT: usize = 70;
const COMPARED: usize = 6;
/// For any log-probability. Logits reach 32, where bf16 has steps of 0.25.
pub const CPU_LIMIT: f32 = 0.25;
/// A GPU multiplies in bf16, and does not keep the CPU's limit. In bf16, transformers is off by 0.52 on these rows.
pub const GPU_LIMIT: f32 = 0.5;
pub const DIVERGENCE_LIMIT: f32 = 5e-4;
/// From bf16.
pub const INT8_DIVERGENCE_LIMIT: f32 = 0.02;

pub static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| kvlodge_tests::model("HuggingFaceTB/SmolLM2-135M-Instruct"));
static TOKENS: LazyLock<Vec<Token>> = LazyLock::new(|| tokenize(&FOLDER, TEXT));

pub fn tokenize(folder: &Path, text: &str) -> Vec<Token> {
    let tokenizer = tokenizers::Tokenizer::from_file(folder.join("tokenizer.json")).unwrap();
    tokenizer.encode(text, false).unwrap().get_ids().to_vec()
}

pub fn weights() -> HashMap<String, Tensor> {
    candle_core::safetensors::load(FOLDER.join("model.safetensors"), &Device::Cpu).unwrap()
}

fn oracle(weights: HashMap<String, Tensor>) -> Vec<Vec<f32>> {
    let config: LlamaConfig = serde_json::from_slice(&std::fs::read(FOLDER.join("config.json")).unwrap()).unwrap();
    let config = config.into_config(false);
    let llama = Llama::load(VarBuilder::from_tensors(weights, DType::F32, &Device::Cpu), &config).unwrap();
    let mut cache = Cache::new(true, DType::F32, &config, &Device::Cpu).unwrap();
    let steps = std::iter::once(0..PROMPT).chain((PROMPT..).map(|position| position..position + 1));
    let mut step = |positions: std::ops::Range<usize>| -> candle_core::Result<Vec<f32>> {
        let tokens = Tensor::new(&TOKENS[positions.clone()], &Device::Cpu)?.unsqueeze(0)?;
        llama.forward(&tokens, positions.start, &mut cache)?.flatten_all()?.to_vec1()
    };
    steps.take(COMPARED).map(|positions| log_softmax(&step(positions).unwrap())).collect()
}

fn compared_run() -> Run {
    Run { logit_rows: COMPARED, ..whole(&TOKENS[..PROMPT + COMPARED - 1]) }
}

/// The mean Kullback–Leibler divergence.
pub fn divergence(expected: &[Vec<f32>], got: &[Vec<f32>]) -> f32 {
    let terms = expected.iter().flatten().zip(got.iter().flatten()).map(|(p, q)| f64::from(p.exp() * (p - q)));
    terms.sum::<f64>() as f32 / expected.len() as f32
}

fn assert_within_rounding(model: &mut Model, run: Run, expected: &[Vec<f32>], kernels: impl Display, limit: f32) {
    let got = log_probabilities(model, run);
    let (worst, divergence) = (distance(&expected.concat(), &got.concat()), divergence(expected, &got));
    println!("{kernels}: the worst log-probability is off by {worst}, and the divergence is {divergence}");
    assert!(worst < limit && divergence < DIVERGENCE_LIMIT, "{kernels}: {worst}, {divergence}");
}

#[test]
fn log_probabilities_agree_with_float32_with_and_without_an_adapter() {
    let adapter = tempfile::tempdir().unwrap();
    kvlodge_tests::write_adapter(adapter.path(), &FOLDER, 1, None);
    let halves =
        candle_core::safetensors::load(adapter.path().join("adapter_model.safetensors"), &Device::Cpu).unwrap();
    let merge = |(name, weight): (&String, &Tensor)| -> candle_core::Result<(String, Tensor)> {
        let half = |which| halves.get(&format!("base_model.model.{}", name.replace("weight", which)));
        let (Some(down), Some(up)) = (half("lora_A.weight"), half("lora_B.weight")) else {
            return Ok((name.clone(), weight.clone()));
        };
        Ok((name.clone(), (weight.to_dtype(DType::F32)? + (up * 2.0)?.matmul(down)?)?))
    };
    let weights = weights();
    let merged = oracle(weights.iter().map(merge).collect::<Result<_, _>>().unwrap());
    let plain = oracle(weights);
    assert!(divergence(&plain, &merged) > 0.01, "the adapter changes too little to be noticed");

    for kernels in Kernels::available() {
        let mut model = load(&FOLDER, &options(kernels)).unwrap();
        assert_within_rounding(&mut model, compared_run(), &plain, kernels, CPU_LIMIT);
        let run = adapted(compared_run(), model.adapters.load(adapter.path()).unwrap());
        assert_within_rounding(&mut model, run, &merged, kernels, CPU_LIMIT);
    }

    let mut model = load_on_gpu(&FOLDER, &gpu_options(&FOLDER, 5, BLOCK_SIZE)).unwrap();
    let run = adapted(compared_run(), model.adapters.load(adapter.path()).unwrap());
    assert_within_rounding(&mut model, compared_run(), &plain, "cuda", GPU_LIMIT);
    assert_within_rounding(&mut model, run, &merged, "cuda", GPU_LIMIT);
}

#[test]
fn int8_stays_close_to_bf16_on_ordinary_text() {
    let answer = |options| log_probabilities(&mut load(&FOLDER, &options).unwrap(), whole(&TOKENS));
    let Some(bf16) = kernel_sets().next().map(|kernels| answer(options(kernels))) else { return };
    for kernels in kernel_sets() {
        let divergence = divergence(&bf16, &answer(Options { quantization: Quantization::Int8, ..options(kernels) }));
        println!("{kernels}: int8 diverges by {divergence} over {} tokens", TOKENS.len());
        assert!(divergence > 0.0 && divergence < INT8_DIVERGENCE_LIMIT, "{kernels}: {divergence}");
    }
}
