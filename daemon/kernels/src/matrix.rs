//! Weights, in the order in which a product reads them.
//!
//! A panel is two vectors of outputs. It holds, group after group, one word for each of its outputs and then the next.

use crate::compressed::Compressed;
use crate::int4::Levels;
use crate::joined::Selection;
use crate::memory::{Arena, Buffer};
use crate::packing::{Format, GROUP, Packing, QUADS, WEIGHT_OFFSET, padded, to_pairs};
use crate::quantize::quantize;
use crate::set::{compiled_for, with_vectors};
use crate::vector::Vector;

pub struct Matrix {
    pub(crate) packing: Packing,
    /// Filled up to whole groups with rows of zeros.
    pub(crate) outputs: usize,
    /// Of inputs.
    pub(crate) groups: usize,
    pub(crate) words: Buffer<u32>,
    pub(crate) storage: Storage,
    /// Empty, or one for each output.
    pub(crate) bias: Vec<f32>,
}

pub(crate) enum Storage {
    /// In the packing's own format.
    Plain,
    Compressed(Compressed),
    Int4(Levels),
    /// It has no words of its own.
    Joined(Vec<(Selection, Matrix)>),
}

impl Matrix {
    /// What a matrix of `[outputs, inputs]` takes from its arena.
    pub fn bytes(packing: Packing, [outputs, inputs]: [usize; 2]) -> usize {
        outputs.next_multiple_of(GROUP) / 2 * inputs.div_ceil(GROUP) * packing.format.panel_vectors() * size_of::<u32>()
    }

    /// A matrix of zeros.
    pub fn new(packing: Packing, shape: [usize; 2], arena: &Arena) -> Self {
        let words = arena.take(Self::bytes(packing, shape) / size_of::<u32>());
        let (outputs, groups) = (shape[0].next_multiple_of(GROUP), shape[1].div_ceil(GROUP));
        Self { packing, outputs, groups, words, storage: Storage::Plain, bias: Vec::new() }
    }

    /// Where a panel's group starts.
    #[inline(always)]
    pub(crate) fn offset(&self, lanes: usize, panel: usize, group: usize) -> usize {
        (panel * self.groups + group) * self.packing.format.panel_vectors() * lanes
    }

    pub fn set_row(&mut self, output: usize, values: &[f32]) {
        assert!(matches!(self.storage, Storage::Plain) && values.len().div_ceil(GROUP) == self.groups);
        with_vectors!(self.packing.vectors, |s| compiled_for!(s, self.write_row(s, output, values)));
    }

    #[inline(always)]
    fn write_row<S: Vector>(&mut self, s: S, output: usize, values: &[f32]) {
        let lanes = S::LANES;
        let (panel, column) = (output / (2 * lanes), output % (2 * lanes));
        for (group, values) in values.chunks(GROUP).enumerate() {
            let start = self.offset(lanes, panel, group);
            let words = &mut self.words[start..];
            if self.packing.format == Format::Bf16 {
                for (index, pair) in to_pairs(&padded(values)).into_iter().enumerate() {
                    words[index * 2 * lanes + column] = pair;
                }
                continue;
            }
            let quantized = quantize(s, &padded(values));
            for (index, quad) in quantized.quads.into_iter().enumerate() {
                words[index * 2 * lanes + column] = quad ^ u32::from_ne_bytes([WEIGHT_OFFSET as u8; 4]);
            }
            let scales: &mut [u16; 2] = bytemuck::cast_mut(&mut words[QUADS * 2 * lanes + column % lanes]);
            scales[column / lanes] = (quantized.scale.to_bits() >> 16) as u16;
        }
    }

    /// All that setting its rows writes, so that it can be saved.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    pub fn words_mut(&mut self) -> &mut [u32] {
        &mut self.words
    }

    pub fn set_bias(&mut self, output: usize, bias: f32) {
        self.bias.resize(self.outputs, 0.0);
        self.bias[output] = bias;
    }

    /// Reads a row back, which lets one matrix be both the embedding and the head.
    pub fn row(&self, output: usize, values: &mut [f32]) {
        let lanes = self.packing.lanes();
        match &self.storage {
            Storage::Plain => {}
            Storage::Compressed(layout) => return layout.row(&self.words, lanes, output, values),
            Storage::Int4(levels) => return self.int4_row(*levels, output, values),
            Storage::Joined(_) => unreachable!("an embedding is one module"),
        }
        let (panel, column) = (output / (2 * lanes), output % (2 * lanes));
        let half = |pair: u32, which: usize| f32::from_bits(pair >> (16 * which) << 16);
        for (group, values) in values.chunks_mut(GROUP).enumerate() {
            let words = &self.words[self.offset(lanes, panel, group)..];
            let word = |index: usize| words[index * 2 * lanes + column];
            for (index, value) in values.iter_mut().enumerate() {
                *value = match self.packing.format {
                    Format::Bf16 => half(word(index / 2), index % 2),
                    Format::Int8 | Format::Int4 => {
                        let byte = i32::from(word(index / 4).to_le_bytes()[index % 4]) - WEIGHT_OFFSET;
                        byte as f32 * half(words[QUADS * 2 * lanes + column % lanes], column / lanes)
                    }
                };
            }
        }
    }
}
