//! Weights that stay in the codes of a quantized checkpoint.
//!
//! A panel holds, for each span of inputs, its scales and then its groups of codes. A vector of codes has 16 bits for
//! each of the panel's outputs: the codes of consecutive inputs, from the lowest bits on. Two shifts and a mask make a
//! code an f16 that is its value times a power of two, which the scale takes back.

use crate::matrix::{Matrix, Storage};
use crate::memory::{Arena, Buffer};
use crate::packing::{Format, GROUP, Packing};
use crate::vector::Vector;

/// The bits of an [`Code::Int4`] scale that hold its zero point. A scale in f16 or bf16 leaves them free.
const ZERO_BITS: u32 = 0xf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// From 0 to 15, less a zero point.
    Int4,
    /// FP4. Its scales must be exact in bf16.
    E2m1,
    /// FP8, without its two codes that are not numbers.
    E4m3,
}

/// A weight is its code's value times a scale.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Compression {
    pub code: Code,
    /// How many of a row's inputs share a scale: a multiple of 32, or all.
    pub span: usize,
    /// The inputs in the order in which they make up spans, unless that is their own.
    pub order: Option<Vec<u32>>,
}

/// One output's weights.
#[derive(Clone, Copy)]
pub struct CodedRow<'a> {
    /// In the inputs' own order. Of two in a byte, the first is in the low half.
    pub codes: &'a [u8],
    /// One for each span.
    pub scales: &'a [f32],
    /// One for each span with [`Code::Int4`], and otherwise none.
    pub zeros: &'a [u8],
}

/// Where a compressed matrix has its codes and scales.
pub(crate) struct Compressed {
    pub code: Code,
    /// The groups of a span.
    span: usize,
    panel_vectors: usize,
    /// For each position of whole groups, its input.
    pub order: Option<Buffer<u32>>,
}

/// One panel's group.
#[derive(Clone, Copy)]
pub(crate) struct Group<'a> {
    pub scales: &'a [u32],
    pub codes: &'a [u32],
}

impl Code {
    pub const ALL: [Self; 3] = [Self::Int4, Self::E2m1, Self::E4m3];

    #[inline(always)]
    pub const fn bits(self) -> usize {
        match self {
            Self::Int4 | Self::E2m1 => 4,
            Self::E4m3 => 8,
        }
    }

    /// The inputs that one vector has codes for.
    #[inline(always)]
    pub(crate) const fn per_vector(self) -> usize {
        16 / self.bits()
    }

    #[inline(always)]
    pub(crate) const fn group_vectors(self) -> usize {
        GROUP / self.per_vector()
    }

    /// Of a span: bf16 pairs, or floats for the left and then the right columns.
    #[inline(always)]
    const fn scale_vectors(self) -> usize {
        match self {
            Self::E2m1 => 1,
            Self::Int4 | Self::E4m3 => 2,
        }
    }

    /// A code's value over that of the f16 which it becomes.
    fn factor(self) -> f32 {
        match self {
            Self::Int4 => (1 << 24) as f32,
            Self::E2m1 => (1 << 14) as f32,
            Self::E4m3 => (1 << 8) as f32,
        }
    }

    /// For the code at `index` of 16 bits: how far to shift left, how far to shift right with the sign, and the mask.
    #[inline(always)]
    const fn to_f16(self, index: usize) -> ([usize; 2], u32) {
        match self {
            Self::Int4 => ([0, 4 * index], 0x000f),
            Self::E2m1 => ([12 - 4 * index, 3], 0x8e00),
            Self::E4m3 => ([8 - 8 * index, 1], 0xbf80),
        }
    }

    /// The left and right columns' weights for one input of a vector of codes, before their scales. They are exact in
    /// bf16.
    #[inline(always)]
    pub(crate) fn widen<S: Vector>(self, s: S, codes: S::V, index: usize, zeros: [S::V; 2]) -> [S::V; 2] {
        let ([left, right], mask) = self.to_f16(index);
        let values = s.widen_halves(s.and(s.shift_halves(codes, left, right), s.splat_bits(mask << 16 | mask)));
        if self == Self::Int4 { [s.sub(values[0], zeros[0]), s.sub(values[1], zeros[1])] } else { values }
    }

    #[inline(always)]
    pub(crate) fn scales<S: Vector>(self, s: S, group: Group) -> [S::V; 2] {
        let first = s.load(group.scales);
        if self == Self::E2m1 {
            return [s.low(first), s.high(first)];
        }
        let second = s.load(&group.scales[S::LANES..]);
        if self == Self::E4m3 {
            return [first, second];
        }
        let mask = s.splat_bits(!ZERO_BITS);
        [s.and(first, mask), s.and(second, mask)]
    }

    /// What [`Self::widen`] subtracts.
    #[inline(always)]
    pub(crate) fn zeros<S: Vector>(self, s: S, group: Group) -> [S::V; 2] {
        let mut zeros = [s.splat(0.0); 2];
        if self == Self::Int4 {
            // The last bit of one half is worth as much as that of the least f16.
            let half = s.splat(0.5);
            for (side, zero) in zeros.iter_mut().enumerate() {
                let bits = s.and(s.load(&group.scales[side * S::LANES..]), s.splat_bits(ZERO_BITS));
                *zero = s.sub(s.or(bits, half), half);
            }
        }
        zeros
    }
}

impl Compression {
    /// What a matrix of `[outputs, inputs]` takes from its arena.
    pub fn bytes(&self, [outputs, inputs]: [usize; 2]) -> usize {
        let order = if self.order.is_some() { inputs.next_multiple_of(GROUP) } else { 0 };
        (outputs.next_multiple_of(GROUP) / 2 * self.panel_vectors(inputs) + order) * size_of::<u32>()
    }

    fn panel_vectors(&self, inputs: usize) -> usize {
        inputs.div_ceil(self.span) * self.code.scale_vectors() + inputs.div_ceil(GROUP) * self.code.group_vectors()
    }
}

impl Compressed {
    /// In vectors, where a panel's group has its scales and its codes.
    #[inline(always)]
    pub fn offsets(&self, panel: usize, group: usize) -> [usize; 2] {
        let (scale_vectors, group_vectors) = (self.code.scale_vectors(), self.code.group_vectors());
        // A division of 32 bits is several times as fast on older processors.
        let span = (group as u32 / self.span as u32) as usize;
        let start = panel * self.panel_vectors + span * scale_vectors;
        [start + span * self.span * group_vectors, start + scale_vectors + group * group_vectors]
    }

    #[inline(always)]
    pub fn group<'a, S: Vector>(&self, _: S, words: &'a [u32], panel: usize, group: usize) -> Group<'a> {
        let [scales, codes] = self.offsets(panel, group);
        Group { scales: &words[scales * S::LANES..], codes: &words[codes * S::LANES..] }
    }

    /// Reads one output's weights back.
    pub fn row(&self, words: &[u32], lanes: usize, output: usize, values: &mut [f32]) {
        let (code, halves) = (self.code, bytemuck::cast_slice::<_, u16>(words));
        let (panel, column) = (output / (2 * lanes), output % (2 * lanes));
        for position in 0..values.len() {
            let [scales, codes] = self.offsets(panel, position / GROUP);
            let scale = match code {
                Code::E2m1 => u32::from(halves[2 * (scales * lanes + column % lanes) + column / lanes]) << 16,
                Code::Int4 | Code::E4m3 => words[scales * lanes + column],
            };
            let zero = if code == Code::Int4 { scale & ZERO_BITS } else { 0 };
            let half = halves[(codes + position % GROUP / code.per_vector()) * 2 * lanes + column];
            let ([left, right], mask) = code.to_f16(position % code.per_vector());
            let value = crate::vector::widen_half(((half << left) as i16 >> right) as u16 & mask as u16);
            let input = self.order.as_ref().map_or(position, |order| order[position] as usize);
            values[input] = (value - zero as f32 / code.factor()) * f32::from_bits(scale - zero);
        }
    }

    /// The codes that one vector holds of a row, from the position `first` on.
    #[inline(always)]
    fn half(&self, codes: &[u8], first: usize) -> u16 {
        let bits = self.code.bits();
        let byte = |position: usize| codes.get(position * bits / 8).copied().unwrap_or(0);
        let Some(order) = &self.order else {
            return u16::from_le_bytes([byte(first), byte(first + self.code.per_vector() / 2)]);
        };
        let mut half = 0;
        for (index, &input) in order[first..first + self.code.per_vector()].iter().enumerate() {
            let code = u16::from(byte(input as usize)) >> (input as usize * bits % 8) & ((1 << bits) - 1);
            half |= code << (index * bits);
        }
        half
    }
}

impl Matrix {
    /// A matrix of zeros, whose rows [`Self::set_codes`] sets. It multiplies activations in [`Format::Bf16`].
    pub fn compressed(packing: Packing, shape: [usize; 2], compression: &Compression, arena: &Arena) -> Self {
        let (outputs, inputs) = (shape[0].next_multiple_of(GROUP), shape[1]);
        assert!(packing.format == Format::Bf16);
        assert!(compression.span.is_multiple_of(GROUP) || compression.span >= inputs);
        let order = compression.order.as_ref().map(|order| {
            let mut padded = arena.take::<u32>(inputs.next_multiple_of(GROUP));
            (0..).zip(padded.iter_mut()).for_each(|(position, input)| *input = position);
            padded[..inputs].copy_from_slice(order);
            padded
        });
        let (span, panel_vectors) = (compression.span.min(inputs).div_ceil(GROUP), compression.panel_vectors(inputs));
        let storage = Storage::Compressed(Compressed { code: compression.code, span, panel_vectors, order });
        let words = arena.take(outputs / 2 * panel_vectors);
        Self { packing, outputs, groups: inputs.div_ceil(GROUP), words, storage, bias: Vec::new() }
    }

    pub fn set_codes(&mut self, output: usize, row: CodedRow) {
        let Storage::Compressed(layout) = &self.storage else { panic!("the matrix is not compressed") };
        let (code, lanes) = (layout.code, self.packing.lanes());
        let (panel, column) = (output / (2 * lanes), output % (2 * lanes));
        assert_eq!(row.scales.len(), self.groups.div_ceil(layout.span));
        for (span, scale) in row.scales.iter().enumerate() {
            let start = layout.offsets(panel, span * layout.span)[0] * lanes;
            let bits = (scale * code.factor()).to_bits();
            match code {
                Code::Int4 => self.words[start + column] = bits & !ZERO_BITS | u32::from(row.zeros[span]) & ZERO_BITS,
                Code::E2m1 => self.words[start + column % lanes] |= bits >> 16 << (column / lanes * 16),
                Code::E4m3 => self.words[start + column] = bits,
            }
        }
        let halves: &mut [u16] = bytemuck::cast_slice_mut(&mut self.words);
        for group in 0..self.groups {
            let start = layout.offsets(panel, group)[1];
            for vector in 0..code.group_vectors() {
                let first = group * GROUP + vector * code.per_vector();
                halves[(start + vector) * 2 * lanes + column] = layout.half(row.codes, first);
            }
        }
    }
}
