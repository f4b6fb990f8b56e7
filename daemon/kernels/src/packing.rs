//! How weights and activations are written as 32-bit words, a group of 32 inputs at a time.

use crate::set::{Vectors, with_vectors};
use crate::vector::{Vector, by_halves};

pub(crate) const GROUP: usize = 32;
/// The words of a group in bf16, and in bytes.
pub(crate) const PAIRS: usize = GROUP / 2;
pub(crate) const QUADS: usize = GROUP / 4;
/// What is added to a weight's byte, since the instructions need one side unsigned.
pub(crate) const WEIGHT_OFFSET: i32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Bf16,
    /// Weights and activations in bytes, each with a scale for every group.
    Int8,
}

impl Format {
    /// The words of one row's group of activations. Bytes are followed by their scale and their sums' first value.
    #[inline(always)]
    pub(crate) const fn row_words<S: Vector>(self) -> usize {
        match self {
            Self::Int8 => QUADS + 2,
            Self::Bf16 if S::DOTS => PAIRS,
            Self::Bf16 => GROUP,
        }
    }

    /// The vectors of one panel's group of weights. Bytes are followed by their scales, as bf16 pairs.
    #[inline(always)]
    pub(crate) const fn panel_vectors(self) -> usize {
        match self {
            Self::Int8 => 2 * QUADS + 1,
            Self::Bf16 => 2 * PAIRS,
        }
    }

    /// Writes one row's group of activations.
    #[inline(always)]
    pub(crate) fn encode<S: Vector>(self, values: &[f32; GROUP], words: &mut [u32]) {
        match self {
            Self::Int8 => {
                let Quantized { quads, scale, sums } = quantize(values);
                let [low, high] = sums.map(|sum| (-WEIGHT_OFFSET * sum) as u32);
                words[..QUADS].copy_from_slice(&quads);
                words[QUADS] = scale.to_bits();
                words[QUADS + 1] = if S::DOTS { low.wrapping_add(high) } else { high << 16 | low & 0xffff };
            }
            Self::Bf16 if S::DOTS => words[..PAIRS].copy_from_slice(&to_pairs(values)),
            Self::Bf16 => words[..GROUP].copy_from_slice(bytemuck::cast_slice(values)),
        }
    }
}

/// The layout that one [`crate::Cpu`] computes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    pub(crate) vectors: Vectors,
    pub(crate) format: Format,
}

impl Packing {
    pub(crate) fn lanes(self) -> usize {
        with_vectors!(self.vectors, |s| self.measures(s)[0])
    }

    pub(crate) fn tile_rows(self) -> usize {
        with_vectors!(self.vectors, |s| self.measures(s)[1])
    }

    pub(crate) fn row_words(self) -> usize {
        with_vectors!(self.vectors, |s| self.measures(s)[2])
    }

    fn measures<S: Vector>(self, _: S) -> [usize; 3] {
        [S::LANES, S::TILE_ROWS, self.format.row_words::<S>()]
    }
}

/// The nearest bf16, with ties to even.
#[inline(always)]
pub(crate) fn to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16
}

#[inline(always)]
pub(crate) fn to_pairs(values: &[f32; GROUP]) -> [u32; PAIRS] {
    let mut halves = [0u16; GROUP];
    for (half, &value) in halves.iter_mut().zip(values) {
        *half = to_bf16(value) as u16;
    }
    bytemuck::cast(halves)
}

/// Up to a group of values, filled up with zeros.
#[inline(always)]
pub(crate) fn padded(values: &[f32]) -> [f32; GROUP] {
    values.try_into().unwrap_or_else(|_| {
        let mut group = [0.0; GROUP];
        group[..values.len()].copy_from_slice(values);
        group
    })
}

pub(crate) struct Quantized {
    /// Value `i` is byte `i / QUADS` of word `i % QUADS`.
    pub quads: [u32; QUADS],
    /// Exact in bf16.
    pub scale: f32,
    /// Of the group's first and second half.
    pub sums: [i32; 2],
}

/// Rounds a group to bytes whose products can be summed in 16 bits, which takes a third fewer instructions.
///
/// Each half of the group gets a length of at most 181, so by Cauchy–Schwarz its product with another such half is
/// under 2^15. And two bytes that are multiplied together add up to at most 128, so their product never saturates.
#[inline(always)]
pub(crate) fn quantize(values: &[f32; GROUP]) -> Quantized {
    /// Rounding adds up to 1 to a pair, and up to 2 to a half's length.
    const LARGEST_PAIR: f32 = 127.0;
    const LONGEST_HALF: f32 = 179.0;
    /// Keeps squares, and products of scales, from vanishing.
    const LEAST_SCALE: f32 = 1e-15;
    /// Adding this leaves the nearest integer in a float's low bits.
    const ROUNDER: f32 = 12_582_912.0;

    // Magnitudes are compared as integers, which runs on vectors and keeps a NaN.
    let magnitude = |value: f32| value.abs().to_bits();
    let (mut reach, mut squares) = ([0; QUADS], [[0.0; QUADS]; 2]);
    for (half, squares) in values.as_chunks::<PAIRS>().0.iter().zip(&mut squares) {
        for word in 0..QUADS {
            let (a, b) = (half[word], half[QUADS + word]);
            reach[word] = reach[word].max(magnitude(a)).max(magnitude(b)).max(magnitude(a + b));
            squares[word] = a * a + b * b;
        }
    }
    let reach = f32::from_bits(reach.into_iter().fold(0, u32::max));
    let [first, second] = &mut squares;
    let length = by_halves(first, |a, b| a + b).max(by_halves(second, |a, b| a + b)).sqrt();
    let scale = magnitude(reach * LARGEST_PAIR.recip()).max(magnitude(length * LONGEST_HALF.recip()));
    let scale = f32::from_bits((scale.max(LEAST_SCALE.to_bits()) + 0xffff) & 0xffff_0000);

    let inverse = scale.recip();
    let mut bytes = [0; GROUP];
    for (byte, value) in bytes.iter_mut().zip(values) {
        *byte = (value * inverse + ROUNDER).to_bits() as i8 as i32;
    }
    let mut quads = [0; QUADS];
    for (byte, bytes) in bytes.as_chunks::<QUADS>().0.iter().enumerate() {
        for (quad, &value) in quads.iter_mut().zip(bytes) {
            *quad |= (value as u32 & 0xff) << (8 * byte);
        }
    }
    Quantized { quads, scale, sums: [bytes[..PAIRS].iter().sum(), bytes[PAIRS..].iter().sum()] }
}
