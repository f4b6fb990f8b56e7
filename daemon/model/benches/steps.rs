//! Whole steps of a real model: SmolLM2-135M-Instruct, or the hub model that `KVLODGE_BENCH_MODEL` names.
//! The group `qwen3_5` has generated weights in the shape of Qwen3.5-0.8B.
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

mod qwen3_5 {
    use std::sync::{LazyLock, Mutex};

    use divan::Bencher;
    use divan::counter::BytesCount;
    use kvlodge_backend::{Backend, BlockId, Run, RunStates};
    use kvlodge_model::{Config, Kernels, KvDtype, Options, Quantization};
    use serde_json::json;

    use super::{BLOCK_SIZE, BLOCKS};

    /// A prompt's token costs two operations for each: 0.995 GFLOP.
    const LAYER_WEIGHTS: usize = 497_614_848;
    /// What a step reads in bf16, with the head.
    const WEIGHT_BYTES: usize = 2 * (LAYER_WEIGHTS + 248_320 * 1024);

    static BACKEND: LazyLock<Mutex<Box<dyn Backend>>> = LazyLock::new(|| {
        let settings = json!({
            "model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24,
            "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "rope_theta": 1e7,
            "tie_word_embeddings": true,
        });
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), settings.to_string()).unwrap();
        let config = Config::read(folder.path()).unwrap();
        assert_eq!(2 * config.parameters() as usize, WEIGHT_BYTES);
        let options = Options {
            blocks: BLOCKS,
            block_size: BLOCK_SIZE,
            threads: std::thread::available_parallelism().unwrap().get(),
            quantization: Quantization::None,
            kv_dtype: KvDtype::Bf16,
            kernels: Kernels::chosen().unwrap(),
        };
        Mutex::new(kvlodge_model::load_generated(&config, &options).unwrap())
    });

    /// Times a step in which each of `streams` adds `new` tokens to `earlier` ones.
    fn step(bencher: Bencher, streams: usize, earlier: usize, new: usize) {
        let mut backend = BACKEND.lock().unwrap();
        let mut free = 0..BLOCKS as BlockId;
        let tokens = |count: usize| (0..count).map(|index| (index * 7919 % 30_000) as u32).collect();
        let mut runs = Vec::new();
        for _ in 0..streams {
            let blocks = free.by_ref().take((earlier + new).div_ceil(BLOCK_SIZE)).collect();
            let state = free.by_ref().take(backend.states().state_blocks).collect();
            let states = RunStates { state, ..RunStates::default() };
            let before = Run { tokens: tokens(earlier), blocks, states, ..Run::default() };
            backend.forward(std::slice::from_ref(&before), &mut |_, _, _| ()).unwrap();
            runs.push(Run { tokens: tokens(new), start: earlier, logit_rows: 1, ..before });
        }
        bencher.counter(streams * new).bench_local(|| backend.forward(&runs, &mut |_, _, _| ()).unwrap());
    }

    #[divan::bench(sample_count = 3)]
    fn cold_512(bencher: Bencher) {
        step(bencher, 1, 0, 512);
    }

    #[divan::bench(sample_count = 1)]
    fn cold_2048(bencher: Bencher) {
        step(bencher, 1, 0, 2048);
    }

    #[divan::bench(sample_count = 40)]
    fn decode_1(bencher: Bencher) {
        step(bencher.counter(BytesCount::new(WEIGHT_BYTES)), 1, 96, 1);
    }

    #[divan::bench(sample_count = 10)]
    fn decode_8(bencher: Bencher) {
        step(bencher, 8, 8, 1);
    }
}

fn main() {
    divan::main();
}
