//! Whole steps of a real model: SmolLM2-135M-Instruct, or the hub model that `KVLODGE_BENCH_MODEL` names.
//!
//! `KVLODGE_KERNELS` chooses the kernel set. An item is a token.

use std::fmt;
use std::sync::{Mutex, OnceLock};

use divan::Bencher;
use kvlodge_backend::{BlockId, Run};
use kvlodge_model::{Config, Kernels, KvDtype, Model, Options, Quantization};

const BLOCK_SIZE: usize = 16;
const BLOCKS: usize = 1056;
const WAYS: [Way; 5] = [
    Way { quantization: Quantization::None, kv_dtype: KvDtype::Bf16 },
    Way { quantization: Quantization::None, kv_dtype: KvDtype::Int8 },
    Way { quantization: Quantization::Int8, kv_dtype: KvDtype::Bf16 },
    Way { quantization: Quantization::Int8, kv_dtype: KvDtype::Int8 },
    Way { quantization: Quantization::Int4, kv_dtype: KvDtype::Bf16 },
];

static MODELS: [[OnceLock<Mutex<Model>>; 2]; 3] = [const { [const { OnceLock::new() }; 2] }; 3];

#[derive(Clone, Copy)]
struct Way {
    quantization: Quantization,
    kv_dtype: KvDtype,
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "quantization {}, KV {}", self.quantization, self.kv_dtype)
    }
}

fn load(Way { quantization, kv_dtype }: Way) -> Mutex<Model> {
    let repo = std::env::var("KVLODGE_BENCH_MODEL").unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let (folder, threads) = (kvlodge_tests::model(&repo), std::thread::available_parallelism().unwrap().get());
    let kernels = Kernels::chosen().unwrap();
    let options = Options { blocks: BLOCKS, block_size: BLOCK_SIZE, threads, quantization, kv_dtype, kernels };
    Mutex::new(kvlodge_model::load(&folder, &Config::read(&folder).unwrap(), &options).unwrap())
}

/// Times a step in which each of `streams` adds `new` tokens to `shared` common ones and `own` others.
///
/// The earlier keys and values are whatever the pool holds, which costs the same as real ones.
fn step(bencher: Bencher, way: Way, streams: usize, [shared, own, new]: [usize; 3]) {
    let (common, private) = (shared / BLOCK_SIZE, (own + new).div_ceil(BLOCK_SIZE));
    let run = |stream: usize| {
        let blocks = (0..common).chain((common + stream * private..).take(private)).map(|block| block as BlockId);
        let tokens = (0..new).map(|index| ((stream * new + index) * 7919 % 30_000) as u32).collect();
        Run { tokens, start: shared + own, blocks: blocks.collect(), logit_rows: 1, ..Run::default() }
    };
    let runs: Vec<Run> = (0..streams).map(run).collect();
    let model = MODELS[way.quantization as usize][way.kv_dtype as usize].get_or_init(|| load(way));
    let mut model = model.lock().unwrap();
    bencher.counter(streams * new).bench_local(|| model.backend.forward(&runs, &mut |_, _, _| ()).unwrap());
}

#[divan::bench(args = WAYS, sample_count = 5)]
fn cold_512(bencher: Bencher, way: Way) {
    step(bencher, way, 1, [0, 0, 512]);
}

#[divan::bench(args = WAYS, sample_count = 1)]
fn cold_2048(bencher: Bencher, way: Way) {
    step(bencher, way, 1, [0, 0, 2048]);
}

#[divan::bench(args = WAYS, sample_count = 20)]
fn warm_2048(bencher: Bencher, way: Way) {
    step(bencher, way, 1, [2048, 0, 16]);
}

#[divan::bench(args = WAYS, sample_count = 40)]
fn decode_1(bencher: Bencher, way: Way) {
    step(bencher, way, 1, [0, 96, 1]);
}

#[divan::bench(args = WAYS, sample_count = 30)]
fn decode_1_after_2048(bencher: Bencher, way: Way) {
    step(bencher, way, 1, [0, 2048, 1]);
}

#[divan::bench(args = WAYS, sample_count = 100)]
fn decode_1_after_4096(bencher: Bencher, way: Way) {
    step(bencher, way, 1, [0, 4096, 1]);
}

#[divan::bench(args = WAYS, sample_count = 50)]
fn decode_4_after_4096(bencher: Bencher, way: Way) {
    step(bencher, way, 4, [0, 4096, 1]);
}

#[divan::bench(args = WAYS, sample_count = 30)]
fn decode_3_sharing_512(bencher: Bencher, way: Way) {
    step(bencher, way, 3, [512, 128, 1]);
}

#[divan::bench(args = WAYS, sample_count = 30)]
fn decode_8(bencher: Bencher, way: Way) {
    step(bencher, way, 8, [0, 64, 1]);
}

#[divan::bench(args = WAYS, sample_count = 20)]
fn decode_16_sharing_2048(bencher: Bencher, way: Way) {
    step(bencher, way, 16, [2048, 32, 1]);
}

fn main() {
    divan::main();
}
