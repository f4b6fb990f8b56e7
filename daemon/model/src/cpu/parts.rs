//! Packs one product. Its modules need not be stored alike: those that are make up one part of the matrix.

use std::ops::Range;

use kvlodge_checkpoint::{self as checkpoint, QuantizedRow, StoredTensor};
use kvlodge_kernels::{Arena, Code, CodedRow, Compression, Format, Levels, Matrix, OutOfRange, Packing, Selection};

use super::weights::packed_row;
use crate::error::Result;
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
        match &self.compression {
            _ if packing.format() == Format::Int4 => Matrix::int4_bytes(shape),
            Some(compression) => compression.bytes(shape),
            None => Matrix::bytes(packing, shape),
        }
    }

    /// `restore` may fill a matrix of floats from elsewhere, and says whether it has.
    pub fn load(
        &self,
        stored: &StoredLinear,
        packing: Packing,
        arena: &Arena,
        restore: impl Fn(&mut Matrix) -> bool,
    ) -> Result<(Selection, Matrix)> {
        let selection = self.selection(stored);
        let shape = [selection.rows(), stored.linear.inputs];
        let is_int4 = packing.format() == Format::Int4;
        let mut matrix = match &self.compression {
            None if is_int4 => Matrix::int4(packing, shape, Levels::Bell, arena),
            None => Matrix::new(packing, shape, arena),
            Some(compression) if is_int4 => Matrix::int4(packing, shape, self.levels(stored, compression)?, arena),
            Some(compression) => Matrix::compressed(packing, shape, compression, arena),
        };
        let is_restored = self.compression.is_none() && restore(&mut matrix);
        if is_restored {
            return Ok((selection, matrix));
        }
        let place = |output: usize| selection.row(packed_row(stored.linear, output));
        match &self.compression {
            None if is_int4 => self.each_row(stored, |output, values| matrix.set_int4_row(place(output), values))?,
            None => self.each_row(stored, |output, values| {
                matrix.set_row(place(output), values);
                Ok(())
            })?,
            Some(Compression { span, .. }) if is_int4 => {
                self.each_coded_row(stored, |output, row| matrix.set_int4_codes(place(output), row, *span))?;
            }
            Some(_) => self.each_coded_row(stored, |output, row| {
                matrix.set_codes(place(output), row);
                Ok(())
            })?,
        }
        Ok((selection, matrix))
    }

    /// Bytes share a scale with their neighbours, so the inputs cannot be gathered into another order.
    fn levels(&self, stored: &StoredLinear, compression: &Compression) -> Result<Levels> {
        let refuse = |cause: &str| {
            stored.weights[self.tensors[0]]
                .error(&format!("{cause}, so it cannot be used with quantization int4"))
                .into()
        };
        if compression.order.is_some() {
            return Err(refuse("is in act-order"));
        }
        Levels::of(compression.code).ok_or_else(|| refuse("is in FP8"))
    }

    fn each_row(
        &self,
        stored: &StoredLinear,
        mut take: impl FnMut(usize, &[f32]) -> Result<(), OutOfRange>,
    ) -> Result<()> {
        stored.bands(|first, band| {
            let Some(&tensor) = self.tensors.iter().find(|&&tensor| outputs(stored, tensor).contains(&first)) else {
                return Ok(());
            };
            for (output, values) in (first..).zip(band.chunks(stored.linear.inputs)) {
                take(output, values).map_err(|error| stored.weights[tensor].error(&error.to_string()))?;
            }
            Ok(())
        })
    }

    fn each_coded_row(
        &self,
        stored: &StoredLinear,
        mut take: impl FnMut(usize, CodedRow) -> Result<(), OutOfRange>,
    ) -> Result<()> {
        for &tensor in &self.tensors {
            let (weight, above) = (&stored.weights[tensor], outputs(stored, tensor).start);
            weight.quantized().expect("it has a compression").rows(|row, QuantizedRow { codes, scales, zeros }| {
                take(stored.output(above + row), CodedRow { codes, scales, zeros })
                    .map_err(|error| weight.error(&error.to_string()))
            })?;
        }
        Ok(())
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
