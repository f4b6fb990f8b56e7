//! One tensor, read a band of rows at a time so that loading never holds a second copy of the weights.

use std::path::Path;

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::files::Shard;
use crate::generated::Noise;
use crate::{Encoding, Error, QuantizedTensor, Result};

/// A tensor as its checkpoint stores it.
#[derive(Clone)]
pub struct StoredTensor<'a> {
    pub name: String,
    pub shape: Vec<usize>,
    pub encoding: Encoding,
    data: Data<'a>,
    /// Of the first byte, in `data`.
    offset: u64,
    /// With this, the values come from its tensors.
    quantized: Option<Box<QuantizedTensor<'a>>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Data<'a> {
    File(&'a Shard),
    Generated(Noise),
}

/// As many rows as stay in a core's own cache.
pub fn band_rows(columns: usize) -> usize {
    (131_072 / columns).next_multiple_of(32).max(32)
}

impl<'a> StoredTensor<'a> {
    pub(crate) fn new(name: &str, shape: &[usize], encoding: Encoding, data: Data<'a>, offset: u64) -> Self {
        Self { name: name.to_owned(), shape: shape.to_vec(), encoding, data, offset, quantized: None }
    }

    pub(crate) fn of_codes(name: &str, shape: &[usize], quantized: QuantizedTensor<'a>) -> Self {
        let Self { encoding, data, offset, .. } = quantized.codes;
        Self { quantized: Some(Box::new(quantized)), ..Self::new(name, shape, encoding, data, offset) }
    }

    /// The codes and scales of a matrix that is stored so.
    pub fn quantized(&self) -> Option<&QuantizedTensor<'a>> {
        self.quantized.as_deref()
    }

    pub fn rows(&self) -> usize {
        self.shape[0]
    }

    /// The values in one row, however many dimensions they span.
    pub fn columns(&self) -> usize {
        self.shape[1..].iter().product()
    }

    /// One row as a tensor of its own, such as one expert's matrix in a stack of them.
    pub fn row(&self, index: usize) -> Self {
        assert!(index < self.rows());
        if let Some(quantized) = self.quantized() {
            assert!(self.shape.len() > 2, "only a stack of quantized matrices has rows of its own");
            return Self::of_codes(&self.name, &self.shape[1..], quantized.pick(index));
        }
        let offset = self.offset + self.bytes_of(index * self.columns()) as u64;
        Self::new(&self.name, &self.shape[1..], self.encoding, self.data, offset)
    }

    /// As it is stored.
    pub fn bytes(&self) -> usize {
        self.quantized().map_or(self.bytes_of(self.shape.iter().product()), QuantizedTensor::bytes)
    }

    fn bytes_of(&self, values: usize) -> usize {
        values * self.encoding.bitsize() / 8
    }

    /// Fills `out` with the stored bytes from `start` on.
    pub fn read_bytes(&self, start: usize, out: &mut [u8]) -> Result<()> {
        assert!(self.quantized.is_none() && start + out.len() <= self.bytes());
        let offset = self.offset + start as u64;
        match self.data {
            Data::File(shard) => shard.read(offset, out)?,
            Data::Generated(noise) => noise.fill(offset, out),
        }
        Ok(())
    }

    /// All values as they are stored, in a type of their size.
    pub(crate) fn values<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.bytes() / size_of::<T>()];
        self.read_bytes(0, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// All values, which must be stored as floats or be a quantized matrix.
    pub fn floats(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.shape.iter().product()];
        if let Some(quantized) = self.quantized() {
            quantized.float_bands(|first, band| {
                values[first * self.columns()..][..band.len()].copy_from_slice(band);
                Ok::<_, Error>(())
            })?;
            return Ok(values);
        }
        self.read_floats(0, &mut values)?;
        Ok(values)
    }

    /// [`Self::floats`], in consecutive bands of [`band_rows`] rows, each with the number of its first row.
    pub fn float_bands<E: From<Error>>(&self, mut take: impl FnMut(usize, &[f32]) -> Result<(), E>) -> Result<(), E> {
        if let Some(quantized) = self.quantized() {
            return quantized.float_bands(take);
        }
        let (rows, columns) = (self.rows(), self.columns());
        let mut band = Vec::new();
        for first in (0..rows).step_by(band_rows(columns)) {
            band.resize(band_rows(columns).min(rows - first) * columns, 0.0);
            self.read_floats(first * columns, &mut band)?;
            take(first, &band)?;
        }
        Ok(())
    }

    /// Whether another tensor of this shape holds the same numbers, in whatever encoding. A quantized one never does.
    pub fn has_same_floats(&self, other: &Self) -> Result<bool> {
        if self.quantized.is_some() || other.quantized.is_some() {
            return Ok(false);
        }
        let mut is_same = true;
        let mut others = Vec::new();
        self.float_bands(|first, band| {
            others.resize(band.len(), 0.0);
            other.read_floats(first * self.columns(), &mut others)?;
            is_same &= band == others;
            Ok::<_, Error>(())
        })?;
        Ok(is_same)
    }

    fn read_floats(&self, first: usize, out: &mut [f32]) -> Result<()> {
        match self.encoding {
            Encoding::F32 => self.read_bytes(self.bytes_of(first), bytemuck::cast_slice_mut(out))?,
            Encoding::F16 => bytemuck::cast_slice::<_, f16>(&self.halves(first, out.len())?).convert_to_f32_slice(out),
            Encoding::BF16 => {
                let halves = self.halves(first, out.len())?;
                out.iter_mut().zip(halves).for_each(|(value, bits)| *value = f32::from_bits(u32::from(bits) << 16));
            }
            other => {
                let supported = "only BF16, F16 and F32 are supported, and what `quantization_config` describes";
                return Err(self.error(&format!("has type {other}; {supported}")));
            }
        }
        // Without an early exit, this loop runs on vectors.
        let is_finite = out.iter().fold(true, |is_finite, value| is_finite & value.is_finite());
        if is_finite { Ok(()) } else { Err(self.error("holds a value that is not a finite number")) }
    }

    fn halves(&self, first: usize, count: usize) -> Result<Vec<u16>> {
        let mut halves = vec![0; count];
        self.read_bytes(self.bytes_of(first), bytemuck::cast_slice_mut(&mut halves))?;
        Ok(halves)
    }

    pub fn error(&self, problem: &str) -> Error {
        let path = match self.data {
            Data::File(shard) => shard.path.as_path(),
            Data::Generated(_) => Path::new("generated weights"),
        };
        Error::new(path, format!("the tensor {} {problem}", self.name))
    }
}
