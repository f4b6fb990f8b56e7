//! Times whole steps on a GPU, from the runs to the picked tokens, on generated weights.

use std::time::Instant;

use kvlodge_backend::{Backend, BlockId, Chooser, Draw, Pick, Picked, Run, Token};
use kvlodge_cuda::Gpu;
use serde_json::json;

use super::{BLOCK_SIZE, Generated, small_model};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::gpu::{OnGpu, weight_bytes};
use crate::options::GpuOptions;
use crate::settings::Settings;
use crate::weights::Weights;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuSpeed {
    pub workload: String,
    pub seconds: f64,
    pub tokens_per_second: f64,
    /// What the target is about. None if this GPU's limit is not known.
    pub achieved: Option<String>,
    /// For an H100.
    pub target: &'static str,
}

struct Scale {
    config: Config,
    streams: usize,
    tokens: usize,
    repeats: usize,
}

impl Scale {
    /// The shape of Llama 3.2 1B. The emulator gets a toy, which only shows that the steps run.
    fn of(gpu: &Gpu) -> Result<Self> {
        if gpu.facts().is_emulated {
            return Ok(Self { config: small_model()?, streams: 4, tokens: 64, repeats: 1 });
        }
        let model = json!({
            "model_type": "llama", "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192,
            "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": true,
        });
        let config = Config::parse(&Settings::from(model), &Settings::default())?;
        Ok(Self { config, streams: 64, tokens: 4096, repeats: 21 })
    }

    /// Of a stream's own blocks, the first `shared` tokens' are those of stream 0.
    fn run(&self, stream: usize, positions: std::ops::Range<usize>, shared: usize) -> Run {
        let own = self.tokens / BLOCK_SIZE + 1;
        let block = |index| (if index < shared / BLOCK_SIZE { index } else { stream * own + index }) as BlockId;
        let token = |position| ((stream + position * position * 31) % self.config.vocabulary()) as Token;
        let (start, blocks) = (positions.start, (0..own).map(block).collect());
        Run { tokens: positions.map(token).collect(), start, blocks, logit_rows: 1, ..Run::default() }
    }
}

/// Draws every token on these terms.
struct Drawing(Draw);

impl Chooser for Drawing {
    fn pick(&mut self, _: usize, _: usize) -> Option<Pick> {
        Some(Pick { draw: self.0.clone(), ..Pick::default() })
    }

    fn take(&mut self, _: usize, _: usize, _: Option<Picked>) {}
}

/// Each time is a median. Needs no files, and about 14 GiB of the GPU's memory.
pub fn gpu_speeds(gpu: &Gpu) -> Result<Vec<GpuSpeed>> {
    let scale = Scale::of(gpu)?;
    let (&Scale { streams, tokens, repeats, .. }, architecture) = (&scale, &scale.config.architecture);
    let pool_bytes = Some((streams * (tokens + BLOCK_SIZE) * architecture.kv_bytes_per_token()) as u64);
    let options = GpuOptions { block_size: BLOCK_SIZE, pool_bytes, adapter_bytes: 0, fuses: true };
    let mut backend = OnGpu::load(Weights { architecture, source: &Generated }, gpu, &options)?;
    if let Some((kernel, verdict)) = backend.verdicts.iter().find(|(_, verdict)| verdict.is_fault()) {
        return Err(Error::Compute(format!("on the benchmark's shape, the kernel `{kernel}` is wrong: {verdict}")));
    }
    let mut median = |steps: &mut dyn Iterator<Item = &[Run]>, draw: Draw| {
        let drawing = &mut Drawing(draw);
        let time = |runs| {
            let started = Instant::now();
            backend.choose(runs, drawing).map(|()| started.elapsed())
        };
        let mut times = steps.map(time).collect::<Result<Vec<_>, _>>()?;
        times.sort();
        Ok::<_, Error>(times[times.len() / 2].as_secs_f64())
    };

    // These prompts are also the streams' contexts.
    let prompts: Vec<_> = (0..streams).map(|stream| scale.run(stream, 0..tokens, 0)).collect();
    let prefill = median(&mut prompts.chunks(1), Draw::default())?;
    let mut decode = |streams: usize, context: usize, shared: usize, draw: Draw| {
        let runs: Vec<_> = (0..streams).map(|stream| scale.run(stream, context..context + 1, shared)).collect();
        median(&mut std::iter::repeat_n(&runs[..], repeats), draw)
    };
    let apart = decode(streams, tokens, 0, Draw::default())?;
    let together = decode(streams, tokens, tokens, Draw::default())?;
    let (few, context) = (streams / 2, tokens / 4);
    let decoding = decode(few, context, 0, Draw::default())?;
    let sampling = decode(few, context, 0, Draw { temperature: 1.0, top_p: 0.9, uniform: 1 << 31, ..Draw::default() })?;

    let bytes = weight_bytes(architecture) as f64 + (few * context * architecture.kv_bytes_per_token()) as f64;
    let in_layers = weight_bytes(architecture) as usize / 2 - architecture.vocabulary * architecture.hidden;
    let in_attention = architecture.layers() * architecture.heads * architecture.head_size * tokens;
    let operations = (2 * tokens * (in_layers + in_attention)) as f64;
    let share =
        |rate: f64, limit: Option<f64>, of: &str| limit.map(|limit| format!("{:.0}% of {of}", 100.0 * rate / limit));
    let speed = |workload, count: usize, seconds, achieved, target| GpuSpeed {
        workload,
        seconds,
        tokens_per_second: count as f64 / seconds,
        achieved,
        target,
    };
    let of_bandwidth = share(bytes / decoding, gpu.facts().bytes_per_second, "bandwidth");
    let of_peak = share(operations / prefill, gpu.facts().operations_per_second, "bf16 peak");
    let gain = Some(format!("{:.1} times as fast", apart / together));
    Ok(vec![
        speed(format!("{few} streams at {context} tokens"), few, decoding, of_bandwidth, "60%"),
        speed("the same, with top_p 0.9".into(), few, sampling, None, ""),
        speed(format!("a prompt of {tokens} tokens"), tokens, prefill, of_peak, "40%"),
        speed(format!("{streams} streams, each on {tokens} tokens"), streams, apart, None, ""),
        speed(format!("{streams} streams on the same {tokens}"), streams, together, gain, "3 times"),
    ])
}
