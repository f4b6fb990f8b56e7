//! Rounds groups of values to bytes whose products can be summed in 16 bits, which takes a quarter fewer instructions.
//!
//! The first two bytes of each word go into one such sum, and the last two into another. Each of these halves of a
//! group gets a length of at most 181, so by Cauchy–Schwarz its product with another half is under 2^15. And the two
//! bytes of a pair add up to at most 128, so that their product with unsigned bytes never saturates.

use crate::packing::{GROUP, QUADS};
use crate::vector::{MOST_LANES, Vector};

/// Rounding adds up to 1 to a pair, and up to 2 to a half's length.
const LARGEST_PAIR: f32 = 127.0;
const LONGEST_HALF: f32 = 179.0;
/// Keeps products of scales from becoming subnormal.
pub(crate) const LEAST_SCALE: f32 = 1e-15;
/// A float of this size has no fraction, so adding it rounds.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

pub(crate) struct Quantized {
    pub quads: [u32; QUADS],
    /// Exact in bf16.
    pub scale: f32,
    /// Of each half.
    pub sums: [i32; 2],
}

#[inline(always)]
pub(crate) fn quantize<S: Vector>(s: S, values: &[f32; GROUP]) -> Quantized {
    let scale = scale(s, values);
    let (inverse, rounder) = (s.splat(scale.recip()), s.splat(ROUNDER));
    let (mut quads, mut sums) = ([0; QUADS], s.splat(0.0));
    for (values, quads) in values.chunks_exact(S::LANES).zip(quads.chunks_exact_mut(S::LANES / 4)) {
        let rounded = s.mul_add(s.load(values), inverse, rounder);
        quads.copy_from_slice(&s.low_bytes(rounded)[..S::LANES / 4]);
        sums = s.add(sums, s.sub(rounded, rounder));
    }
    // The sums also end up in the low bits.
    let mut lanes = [0.0; MOST_LANES];
    s.store(&mut lanes, s.add(sum_halves(s, sums), rounder));
    let scale = if (lanes[0] + lanes[2]).is_nan() { f32::NAN } else { scale };
    Quantized { quads, scale, sums: [i32::from(lanes[0].to_bits() as i16), i32::from(lanes[2].to_bits() as i16)] }
}

/// The least scale in bf16 that keeps the group within both bounds.
#[inline(always)]
fn scale<S: Vector>(s: S, values: &[f32; GROUP]) -> f32 {
    let (mut reach, mut squares) = (s.splat((LEAST_SCALE * LARGEST_PAIR).powi(2)), s.splat(0.0));
    for values in values.chunks_exact(S::LANES) {
        let values = s.load(values);
        let (pairs, square) = (s.add(values, s.exchange(values, 1)), s.mul(values, values));
        reach = s.max(reach, s.max(square, s.mul(pairs, pairs)));
        squares = s.add(squares, square);
    }
    let by_pairs = s.mul(reach, s.splat(LARGEST_PAIR.powi(-2)));
    let by_halves = s.mul(sum_halves(s, squares), s.splat(LONGEST_HALF.powi(-2)));
    bf16_above(s.greatest(s.max(by_pairs, by_halves)).sqrt())
}

/// The least bf16 that is not below a positive `scale`.
#[inline(always)]
pub(crate) fn bf16_above(scale: f32) -> f32 {
    f32::from_bits(scale.to_bits().wrapping_add(0xffff) & 0xffff_0000)
}

/// Gives each lane the sum of its half.
#[inline(always)]
fn sum_halves<S: Vector>(s: S, mut lanes: S::V) -> S::V {
    for distance in [1, 4, 8] {
        if distance < S::LANES {
            lanes = s.add(lanes, s.exchange(lanes, distance));
        }
    }
    lanes
}
