//! Packs one product. Its modules need not be stored alike: those that are make up one part of the matrix.

use std::ops::Range;

use kvlodge_checkpoint::{self as checkpoint, QuantizedRow, StoredTensor};
use kvlodge_kernels::{Arena, Code, CodedRow, Compression, Matrix, Packing, Selection};

use super::weights::packed_row;
use crate::error::{Error, Result};
use crate::weights::StoredLinear;

pub(super) struct Part {
    /// None for floats.
    compression: Option<Compression>,
    /// Indices of the stored weights.
    tensors: Vec<usize>,
}

impl Part {
    pub fn all_of(stored: &StoredLinear) -> Result<Vec<Self>> {
        let mut parts: Vec<Self> = Vec::new();
        for (tensor, weight) in stored.weights.iter().enumerate() {
            let compression = compression(weight)?;
            match parts.iter_mut().find(|part| part.compression == compression) {
                Some(part) => part.tensors.push(tensor),
                None => parts.push(Self { compression, tensors: vec![tensor] }),
            }
        }
        Ok(parts)
    }

    /// What it takes from the arena.
    pub fn bytes(&self, stored: &StoredLinear, packing: Packing) -> usize {
        let shape = [self.selection(stored).rows(), stored.linear.inputs];
        self.compression.as_ref().map_or(Matrix::bytes(packing, shape), |compression| compression.bytes(shape))
    }

    pub fn load(&self, stored: &StoredLinear, packing: Packing, arena: &Arena) -> Result<(Selection, Matrix)> {
        let (linear, selection) = (stored.linear, self.selection(stored));
        let shape = [selection.rows(), linear.inputs];
        let place = |output: usize| selection.row(packed_row(linear, output));
        let Some(compression) = &self.compression else {
            let mut matrix = Matrix::new(packing, shape, arena);
            stored.bands(|first, band| {
                if self.tensors.iter().any(|&tensor| outputs(stored, tensor).contains(&first)) {
                    for (output, values) in (first..).zip(band.chunks(linear.inputs)) {
                        matrix.set_row(place(output), values);
                    }
                }
                Ok(())
            })?;
            return Ok((selection, matrix));
        };
        let mut matrix = Matrix::compressed(packing, shape, compression, arena);
        for &tensor in &self.tensors {
            let above = outputs(stored, tensor).start;
            let quantized = stored.weights[tensor].quantized().expect("it has a compression");
            quantized.rows(|row, QuantizedRow { codes, scales, zeros }| {
                matrix.set_codes(place(stored.output(above + row)), CodedRow { codes, scales, zeros });
                Ok::<_, Error>(())
            })?;
        }
        Ok((selection, matrix))
    }

    fn selection(&self, stored: &StoredLinear) -> Selection {
        let outputs = self.tensors.iter().flat_map(|&tensor| outputs(stored, tensor));
        Selection::of(outputs.map(|output| packed_row(stored.linear, output)))
    }
}

/// Those of a product's outputs that one of its tensors gives.
fn outputs(stored: &StoredLinear, tensor: usize) -> Range<usize> {
    let is_last = tensor + 1 == stored.weights.len();
    let end = if is_last { stored.linear.outputs() } else { stored.linear.first_output(tensor + 1) };
    stored.linear.first_output(tensor)..end
}

fn compression(weight: &StoredTensor) -> Result<Option<Compression>> {
    let Some(quantized) = weight.quantized() else { return Ok(None) };
    let code = match quantized.code {
        checkpoint::Code::Int4 => Code::Int4,
        checkpoint::Code::E2m1 => Code::E2m1,
        checkpoint::Code::E4m3 => Code::E4m3,
    };
    Ok(Some(Compression { code, span: quantized.span(), order: quantized.order()? }))
}
