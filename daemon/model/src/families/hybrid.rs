//! What the families with recurrent layers have in common.

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use super::builder::Builder;
use crate::decoder::{Columns, Linear, Mixer};
use crate::recurrence::{Convolution, Recurrence, Scan, StateHeads, Update};

pub(super) const LINEAR: &str = "linear_attention";
/// In `layer_types`, with the name that transformers 4 writes.
pub(super) const MAMBA: [&str; 2] = [LINEAR, "mamba"];
/// These bounds are far above any published model, and keep a state's size from overflowing.
const MOST_HEADS: usize = 4096;

/// From the keys for the count of key heads, the count of value heads, and their two sizes.
pub(super) fn state_heads(config: &ConfigJson, [keys, values, key_size, value_size]: [&str; 4]) -> Result<StateHeads> {
    let heads = StateHeads {
        keys: config.count_up_to(keys, None, MOST_HEADS)?,
        values: config.count_up_to(values, None, MOST_HEADS)?,
        key_size: config.count_up_to(key_size, None, StateHeads::LARGEST_SIZE)?,
        value_size: config.count_up_to(value_size, None, StateHeads::LARGEST_SIZE)?,
    };
    if !heads.values.is_multiple_of(heads.keys) {
        return Err(config.error(keys, &format!("must divide `{values}`")));
    }
    Ok(heads)
}

pub(super) fn taps(config: &ConfigJson, key: &str) -> Result<usize> {
    match config.count_up_to(key, None, kvlodge_kernels::MOST_TAPS)? {
        1 => Err(config.error(key, "is 1, and must be at least 2")),
        taps => Ok(taps),
    }
}

pub(super) fn add_convolution(builder: &mut Builder, module: &str, shape: [usize; 2], has_bias: bool) -> Convolution {
    let [channels, taps] = shape;
    let weights = builder.add_vector(&format!("{module}.weight"), channels);
    builder.decoder.vectors[weights.0].taps = Some(taps);
    let bias = has_bias.then(|| builder.add_vector(&format!("{module}.bias"), channels));
    Convolution { channels, taps, weights, bias }
}

/// With the tensors that Gated DeltaNet and Mamba-2 both have under `parent`.
pub(super) fn add_scan(builder: &mut Builder, parent: &str, heads: StateHeads, update: Update) -> Scan {
    let norm_width = match update {
        Update::Delta => heads.value_size,
        Update::Mamba { .. } => heads.value_width(),
    };
    Scan {
        heads,
        update,
        log_rates: builder.add_vector(&format!("{parent}.A_log"), heads.values),
        step_bias: builder.add_vector(&format!("{parent}.dt_bias"), heads.values),
        norm: builder.add_norm(&format!("{parent}.norm"), norm_width),
    }
}

/// Its output is `out_proj` under `parent`, with a bias if the input has one.
pub(super) fn add_recurrence(
    builder: &mut Builder,
    parent: &str,
    input: Linear,
    convolution: Convolution,
    scan: Option<Scan>,
) -> Mixer {
    let width = scan.map_or(convolution.channels, |scan| scan.heads.value_width());
    let output = builder.linear(width, [(&format!("{parent}.out_proj"), builder.decoder.hidden)]);
    Mixer::Recurrent(Recurrence {
        output: builder.add_linear(output.with_bias(input.has_bias)),
        input: builder.add_linear(input),
        convolution,
        scan,
        state_start: builder.decoder.state_bytes() / size_of::<f32>(),
    })
}

/// The settings of Mamba-2 layers, whose keys each family names in its own way.
#[derive(Clone, Copy)]
pub(super) struct Mamba {
    pub heads: StateHeads,
    pub taps: usize,
    pub has_bias: bool,
    pub has_convolution_bias: bool,
}

impl Mamba {
    pub fn add(self, builder: &mut Builder, parent: &str) -> Mixer {
        let (channels, width) = (self.heads.channels(), self.heads.value_width());
        let outputs = width + channels + self.heads.values;
        let input = builder.linear(builder.decoder.hidden, [(&format!("{parent}.in_proj"), outputs)]);
        // The gates are stored first.
        let order = [width..width + channels, 0..width, width + channels..outputs].map(Columns::once).into();
        let input = Linear { order, ..input.with_bias(self.has_bias) };

        let module = format!("{parent}.conv1d");
        let convolution = add_convolution(builder, &module, [channels, self.taps], self.has_convolution_bias);
        let skip = builder.add_vector(&format!("{parent}.D"), self.heads.values);
        let scan = add_scan(builder, parent, self.heads, Update::Mamba { skip });
        add_recurrence(builder, parent, input, convolution, Some(scan))
    }
}

/// transformers limits Mamba's steps in a prompt and not after it, so a limit has no one meaning.
pub(super) fn refuse_step_limit(config: &ConfigJson, key: &str) -> Result<()> {
    let infinity = json!({"__float__": "Infinity"});
    config.allow_only(key, &[json!([0.0, infinity]), json!([0, infinity])])
}
