//! Rounds queries and weights to integers of 16 bits, whose products with bytes take half the instructions of floats.
//!
//! Their steps are 256 times finer than the bytes' own. Sums of integers are exact, so they have no order to keep.

use crate::packing::{GROUP, PAIRS};
use crate::quantize::ROUNDER;

const LARGEST_HALF: usize = i16::MAX as usize - 1;
const LARGEST_BYTE: usize = 128;
/// Its inverse is still a number.
const LEAST_SCALE: f32 = 1e-30;

/// The step with which the values fit, and their product with as many bytes does not overflow.
#[inline(always)]
pub(super) fn scale(values: &[f32]) -> f32 {
    let largest_half = LARGEST_HALF.min(i32::MAX as usize / (LARGEST_BYTE * values.len()) - 1);
    // Positive floats are in the order of their bits, whose maximum the compiler can vectorise.
    let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    f32::from_bits(largest) * (largest_half as f32).recip() + LEAST_SCALE
}

#[inline(always)]
pub(super) fn round(values: &[f32; GROUP], scale: f32) -> [u32; PAIRS] {
    let (inverse, mut halves) = (scale.recip(), [0u16; GROUP]);
    for (half, value) in halves.iter_mut().zip(values) {
        *half = (value * inverse + ROUNDER).to_bits() as u16;
    }
    bytemuck::cast(halves)
}
