//! The part of a key that every position has in common, which int8 leaves out.
//!
//! Qwen2's key biases make a few channels far larger than the rest. Where rotation hardly turns a channel, its bias
//! adds the same to all of a query's scores, which the softmax ignores. Taking a constant from every key is exact at
//! any position, so only the size of what is left to round depends on which channels are chosen.

use kvlodge_kernels::KvDtype;

use crate::decoder::{Attention, Decoder, Projected};
use crate::error::Result;
use crate::weights::StoredWeights;

/// In radians a position. For the first 4,096 positions, a bias that turns so slowly moves by less than its size.
const SLOW_FREQUENCY: f32 = 1.0 / 4096.0;

/// For each of the decoder's pools and each of its layers, what is taken from the rotated keys, or nothing.
pub(crate) type KeyOffsets = Vec<Vec<Vec<f32>>>;

pub(crate) fn key_offsets(decoder: &Decoder, stored: &StoredWeights, dtype: KvDtype) -> Result<KeyOffsets> {
    let mut offsets: KeyOffsets = decoder.pools.iter().map(|pool| vec![Vec::new(); pool.layers]).collect();
    if dtype == KvDtype::Int8 {
        for attention in decoder.attentions().filter(|attention| attention.projected != Projected::Queries) {
            offsets[attention.pool.0][attention.pool_layer] = slow_biases(decoder, stored, attention)?;
        }
    }
    Ok(offsets)
}

fn slow_biases(decoder: &Decoder, stored: &StoredWeights, attention: &Attention) -> Result<Vec<f32>> {
    // After a norm, a bias is no longer the same in every key. And a sink's score would not move with the others.
    if attention.key_norm.is_some() || attention.sinks.is_some() {
        return Ok(Vec::new());
    }
    let heads = decoder.heads(attention);
    let biases = stored.linears[attention.qkv.0].bias()?;
    let of_keys = biases.into_iter().skip(heads.queries * heads.size).take(heads.kv * heads.size);
    let rotary = &decoder.rotaries[attention.rotary.0];
    let mut frequencies = rotary.frequencies.repeat(2);
    frequencies.resize(heads.size, 0.0);
    let amplitude = |channel: usize| if channel % heads.size < rotary.width() { rotary.amplitude } else { 1.0 };
    let of_keys = of_keys.enumerate().map(|(channel, bias)| bias * amplitude(channel));
    let offset = |(bias, &frequency): (f32, &f32)| if frequency <= SLOW_FREQUENCY { bias } else { 0.0 };
    Ok(of_keys.zip(frequencies.iter().cycle()).map(offset).collect())
}
