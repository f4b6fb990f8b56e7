//! The part of a key that every position has in common, which int8 leaves out.
//!
//! Qwen2's key biases make a few channels far larger than the rest. Where rotation hardly turns a channel, its bias
//! adds the same to all of a query's scores, which the softmax ignores. Taking a constant from every key is exact at
//! any position, so only the size of what is left to round depends on which channels are chosen.

use kvlodge_kernels::KvDtype;

use crate::decoder::{Attention, Decoder, Layer, Mixer};
use crate::error::Result;
use crate::weights::StoredWeights;

/// In radians a position. For the first 4,096 positions, a bias that turns so slowly moves by less than its size.
const SLOW_FREQUENCY: f32 = 1.0 / 4096.0;

/// For each layer, what is taken from its rotated keys, or nothing.
pub(crate) fn key_offsets(decoder: &Decoder, stored: &StoredWeights, dtype: KvDtype) -> Result<Vec<Vec<f32>>> {
    let of_layer = |Layer { mixer: Mixer::Attention(attention), .. }: &Layer| match dtype {
        KvDtype::Bf16 => Ok(Vec::new()),
        KvDtype::Int8 => slow_biases(decoder, stored, attention),
    };
    decoder.layers.iter().map(of_layer).collect()
}

fn slow_biases(decoder: &Decoder, stored: &StoredWeights, attention: &Attention) -> Result<Vec<f32>> {
    // After a norm, a bias is no longer the same in every key.
    if attention.head_norms.is_some() {
        return Ok(Vec::new());
    }
    let heads = decoder.heads;
    let biases = stored.linears[attention.qkv.0].bias()?;
    let of_keys = biases.into_iter().skip(heads.queries * heads.size).take(heads.kv * heads.size);
    // The two halves of every head have the same frequencies.
    let frequencies = decoder.rotaries[attention.rotary.0].frequencies.iter().cycle();
    let offset = |(bias, &frequency): (f32, &f32)| if frequency <= SLOW_FREQUENCY { bias } else { 0.0 };
    Ok(of_keys.zip(frequencies).map(offset).collect())
}
