//! Times whole steps on 1, 2, 4 … threads, which shows how far a machine's cores help.

use std::ops::Range;
use std::time::Instant;

use kvlodge_backend::{Backend, BlockId, Draw, Run, Sampler, Token};
use kvlodge_checkpoint::Generated;
use kvlodge_kernels::KvDtype;
use serde_json::json;

use super::gpu_speed::Drawing;
use super::{BLOCK_SIZE, config};
use crate::config::Config;
use crate::error::Result;
use crate::load::cpu_backend;
use crate::options::{Kernels, Options, Quantization};

const VOCABULARY: usize = 32_000;
const MOST_LAYERS: usize = 16;
const REPEATS: usize = 3;

/// Tokens a second, at one count of threads.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StepRates {
    pub threads: usize,
    pub prompt: f64,
    pub one_stream: f64,
    pub many_streams: f64,
}

/// Layers of the size of Llama 3.2 1B's.
pub struct ThreadsSelftest {
    config: Config,
    kernels: Kernels,
    most_threads: usize,
}

impl ThreadsSelftest {
    /// In the prompt, and in each stream's context.
    pub const TOKENS: usize = 256;
    pub const STREAMS: usize = 16;

    /// The model grows with the machine, so that it is quick on a small one and does not fit a large one's caches.
    pub fn new(kernels: Kernels, most_threads: usize) -> Result<Self> {
        let config = config(json!({
            "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 2048, "intermediate_size": 8192,
            "num_hidden_layers": most_threads.clamp(2, MOST_LAYERS), "num_attention_heads": 32,
            "num_key_value_heads": 8, "tie_word_embeddings": true,
        }))?;
        Ok(Self { config, kernels, most_threads })
    }

    pub fn parameters(&self) -> u64 {
        self.config.parameters()
    }

    /// At each power of two below the most threads, and at that. Each is timed as it is asked for.
    pub fn rates(&self) -> impl Iterator<Item = Result<StepRates>> {
        let powers = (0..usize::BITS).map(|power| 1 << power).take_while(|&threads| threads < self.most_threads);
        powers.chain([self.most_threads]).map(|threads| self.rates_on(threads))
    }

    fn rates_on(&self, threads: usize) -> Result<StepRates> {
        let options = Options {
            blocks: Self::STREAMS * Self::TOKENS / BLOCK_SIZE,
            block_size: BLOCK_SIZE,
            threads,
            quantization: Quantization::None,
            kv_dtype: KvDtype::Bf16,
            kernels: self.kernels,
        };
        let (mut backend, _) = cpu_backend(&self.config, &Generated, &options, None)?;
        // The earlier keys and values are whatever the pool holds, which costs the same as real ones.
        let streams: Vec<_> = (0..Self::STREAMS).map(|stream| run(stream, Self::TOKENS - 1..Self::TOKENS)).collect();
        Ok(StepRates {
            threads,
            prompt: rate(&mut *backend, &[run(0, 0..Self::TOKENS)])?,
            one_stream: rate(&mut *backend, &streams[..1])?,
            many_streams: rate(&mut *backend, &streams)?,
        })
    }
}

fn run(stream: usize, positions: Range<usize>) -> Run {
    let own = ThreadsSelftest::TOKENS / BLOCK_SIZE;
    let blocks = (stream * own..(stream + 1) * own).map(|block| block as BlockId).collect();
    let token = |position| ((stream + position) * 7919 % VOCABULARY) as Token;
    Run { start: positions.start, tokens: positions.map(token).collect(), blocks, logit_rows: 1, ..Run::default() }
}

/// Of the fastest of a few steps, with their tokens drawn as by default.
fn rate(backend: &mut dyn Backend, runs: &[Run]) -> Result<f64> {
    let mut drawing = Drawing(Draw { temperature: 1.0, uniform: u32::MAX / 2, ..Draw::default() });
    let mut least_seconds = f64::INFINITY;
    for _ in 0..REPEATS {
        let started = Instant::now();
        backend.submit(runs, &mut drawing, &mut Sampler::default())?;
        least_seconds = least_seconds.min(started.elapsed().as_secs_f64());
    }
    Ok(runs.iter().map(|run| run.tokens.len()).sum::<usize>() as f64 / least_seconds)
}
