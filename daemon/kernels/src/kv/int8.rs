//! Rounds a key or a value to bytes.
//!
//! Each has a scale of its own, so its bytes depend on no other token, and so not on how a prompt is cut or reused.
//!
//! A few channels of a key are often far larger than the rest, and would make the steps of all coarse. So keys and
//! queries first go through a Hadamard transform, which spreads each channel over all and keeps their products.

use crate::quantize::{LEAST_SCALE, ROUNDER, bf16_above};

const LARGEST_BYTE: f32 = 127.0;
const LARGEST_ORDER: usize = 128;

/// How many neighbouring channels of a head the transform mixes.
pub fn hadamard_order(head_size: usize) -> usize {
    LARGEST_ORDER.min(1 << head_size.trailing_zeros())
}

/// Not normalised: the product of two transformed heads is [`hadamard_order`] times theirs.
#[inline(always)]
pub(super) fn hadamard(head: &mut [f32]) {
    butterflies::<1>(head);
    butterflies::<2>(head);
    butterflies::<4>(head);
    butterflies::<8>(head);
    butterflies::<16>(head);
    butterflies::<32>(head);
    butterflies::<{ LARGEST_ORDER / 2 }>(head);
}

#[inline(always)]
fn butterflies<const DISTANCE: usize>(head: &mut [f32]) {
    if !head.len().is_multiple_of(2 * DISTANCE) {
        return;
    }
    for [firsts, seconds] in head.as_chunks_mut::<DISTANCE>().0.as_chunks_mut().0 {
        for (first, second) in firsts.iter_mut().zip(seconds) {
            let sum = *first + *second;
            *second = *first - *second;
            *first = sum;
        }
    }
}

/// Leaves each finite number's byte in its lowest bits, and gives the bits of their scale in bf16.
#[inline(always)]
pub(super) fn round(head: &mut [f32]) -> u16 {
    // Positive floats are in the order of their bits, whose maximum the compiler can vectorise.
    let largest = head.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    let scale = bf16_above((f32::from_bits(largest) / LARGEST_BYTE).max(LEAST_SCALE));
    let inverse = scale.recip();
    for value in head {
        *value = *value * inverse + ROUNDER;
    }
    (scale.to_bits() >> 16) as u16
}
