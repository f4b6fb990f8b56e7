//! Keys and values in int8, stated plainly: each is a byte for every dimension, and then their scale in bf16.

use candle_core::{Result, Tensor};
use half::bf16;
use kvlodge_kernels::hadamard_order;

use super::DEVICE;

pub(super) const SCALE_BYTES: usize = size_of::<bf16>();

/// Multiplies each head by a Hadamard matrix that keeps lengths and products.
pub(super) fn hadamard(heads: &Tensor) -> Result<Tensor> {
    let order = hadamard_order(heads.dims3()?.2);
    let mut mixed = Vec::new();
    for channels in heads.flatten_all()?.to_vec1::<f32>()?.chunks(order) {
        for row in 0..order {
            let sign = |column: usize| if (row & column).count_ones().is_multiple_of(2) { 1f32 } else { -1.0 };
            let sum: f32 = channels.iter().enumerate().map(|(column, value)| sign(column) * value).sum();
            mixed.push(sum / (order as f32).sqrt());
        }
    }
    Tensor::from_vec(mixed, heads.shape(), DEVICE)
}

pub(super) fn encode(heads: &Tensor) -> Result<Tensor> {
    let (rows, count, size) = heads.dims3()?;
    let mut bytes = Vec::new();
    for head in heads.flatten_all()?.to_vec1::<f32>()?.chunks(size) {
        let least = head.iter().fold(0.0, |largest, value| value.abs().max(largest)) / f32::from(i8::MAX);
        let nearest = bf16::from_f32(least);
        let scale = if nearest.to_f32() < least { bf16::from_bits(nearest.to_bits() + 1) } else { nearest };
        bytes.extend(head.iter().map(|value| ((value / scale.to_f32()).round_ties_even() as i8).cast_unsigned()));
        bytes.extend(scale.to_ne_bytes());
    }
    Tensor::from_vec(bytes, (rows, count, size + SCALE_BYTES), DEVICE)
}

pub(super) fn decode(heads: &Tensor) -> Result<Tensor> {
    let (count, rows, width) = heads.dims3()?;
    let size = width - SCALE_BYTES;
    let mut values = Vec::new();
    for head in heads.flatten_all()?.to_vec1::<u8>()?.chunks(width) {
        let scale = bf16::from_ne_bytes([head[size], head[size + 1]]).to_f32();
        values.extend(head[..size].iter().map(|byte| f32::from(byte.cast_signed()) * scale));
    }
    Tensor::from_vec(values, (count, rows, size), DEVICE)
}
