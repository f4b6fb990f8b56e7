//! One quantized matrix, read a slab of rows at a time and given in one form whatever its method.

use super::scheme::Code;
use crate::{Encoding, Error, Result, StoredTensor, band_rows};

/// Enough that a tensor with a column for each output is read in pieces of a fair size.
const SLAB_ROWS: usize = 1024;
/// No trained weight comes near it, and it leaves the kernels room to multiply a scale by a power of two.
const LARGEST_SCALE: f32 = 1e20;
/// The zero point of integers that are stored without one.
const MIDDLE: u8 = 8;
/// For each of a word's eight outputs, the four bits that AWQ keeps it in.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// A weight is its code's value, less any zero point, times the scale of its block.
#[derive(Clone)]
pub struct QuantizedTensor<'a> {
    pub code: Code,
    /// Outputs and inputs. The tensors may have a stack's dimensions before their own.
    pub(crate) shape: [usize; 2],
    pub(crate) block: [usize; 2],
    pub(crate) layout: Layout,
    pub(crate) codes: StoredTensor<'a>,
    pub(crate) scales: StoredTensor<'a>,
    pub(crate) zeros: Option<StoredTensor<'a>>,
    /// For each input, the number of its span.
    pub(crate) groups: Option<StoredTensor<'a>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    /// Codes and scales have a row for each output. A word of zero points has eight outputs, and a row of them all spans.
    Rows,
    /// All have a column for each output. A word has eight inputs' codes, or eight outputs' zero points.
    Gptq { is_first_version: bool },
    /// All have a column for each output, and a word has eight outputs.
    Awq,
}

/// One output's weights.
#[derive(Clone, Copy)]
pub struct QuantizedRow<'a> {
    /// In the inputs' own order. Of two in a byte, the first is in the low half.
    pub codes: &'a [u8],
    /// One for each span. With [`Code::E2m1`] they are powers of two.
    pub scales: &'a [f32],
    /// One for each span with [`Code::Int4`], and otherwise none.
    pub zeros: &'a [u8],
}

impl<'a> QuantizedTensor<'a> {
    /// How many of a row's inputs share a scale: a multiple of 32, or all.
    pub fn span(&self) -> usize {
        self.block[1]
    }

    /// The inputs in the order in which they make up spans, unless that is their own.
    pub fn order(&self) -> Result<Option<Vec<u32>>> {
        let Some(tensor) = &self.groups else { return Ok(None) };
        let groups: Vec<i32> = tensor.values()?;
        if let Some(group) = groups.iter().find(|&&group| !usize::try_from(group).is_ok_and(|at| at < self.spans())) {
            return Err(tensor.error(&format!("names the group {group}, but there are {}", self.spans())));
        }
        let mut order: Vec<u32> = (0..groups.len() as u32).collect();
        order.sort_by_key(|&input| groups[input as usize]);
        let is_in_place = |(position, &input): (usize, &u32)| groups[input as usize] as usize == position / self.span();
        if !order.iter().enumerate().all(is_in_place) {
            return Err(tensor.error(&format!("does not put {} inputs in each group", self.span())));
        }
        Ok((!order.is_sorted()).then_some(order))
    }

    /// Gives each row, with its number.
    pub fn rows<E: From<Error>>(&self, mut take: impl FnMut(usize, QuantizedRow) -> Result<(), E>) -> Result<(), E> {
        let (rows, spans) = (self.shape[0], self.spans());
        let (scales, zeros) = (self.read_scales()?, self.read_zeros()?);
        for first in (0..rows).step_by(SLAB_ROWS) {
            let count = SLAB_ROWS.min(rows - first);
            let slab = self.read_codes(first, count)?;
            for (row, codes) in (first..).zip(slab.chunks_exact(slab.len() / count)) {
                let scales = &scales[row / self.block[0] * spans..][..spans];
                let zeros = zeros.get(row * spans..(row + 1) * spans).unwrap_or_default();
                take(row, QuantizedRow { codes, scales, zeros })?;
            }
        }
        Ok(())
    }

    pub(crate) fn float_bands<E: From<Error>>(
        &self,
        mut take: impl FnMut(usize, &[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let [rows, columns] = self.shape;
        let mut spans: Vec<usize> = (0..columns).map(|input| input / self.span()).collect();
        for (position, input) in self.order()?.into_iter().flatten().enumerate() {
            spans[input as usize] = position / self.span();
        }
        let bits = self.code.bits();
        let values: Vec<f32> = (0..1 << bits).map(|code| value(self.code, code)).collect();
        let mut band = Vec::new();
        self.rows(|row, QuantizedRow { codes, scales, zeros }| {
            band.extend(spans.iter().enumerate().map(|(input, &span)| {
                let code = usize::from(codes[input * bits / 8] >> (input * bits % 8)) & (values.len() - 1);
                (values[code] - zeros.get(span).copied().map_or(0.0, f32::from)) * scales[span]
            }));
            if band.len() == band_rows(columns) * columns || row + 1 == rows {
                take(row + 1 - band.len() / columns, &band)?;
                band.clear();
            }
            Ok(())
        })
    }

    /// One matrix of a stack.
    pub(crate) fn pick(&self, index: usize) -> Self {
        let pick = |tensor: &StoredTensor<'a>| tensor.row(index);
        Self {
            codes: pick(&self.codes),
            scales: pick(&self.scales),
            zeros: self.zeros.as_ref().map(pick),
            groups: self.groups.as_ref().map(pick),
            ..*self
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        [&self.codes, &self.scales].into_iter().chain(&self.zeros).chain(&self.groups).map(StoredTensor::bytes).sum()
    }

    fn spans(&self) -> usize {
        self.shape[1].div_ceil(self.span())
    }

    /// Those of each row of blocks in turn.
    fn read_scales(&self) -> Result<Vec<f32>> {
        let is_exponent = matches!(self.scales.encoding, Encoding::U8 | Encoding::F8_E8M0);
        let scales = match self.code {
            Code::E2m1 | Code::E4m3 if is_exponent => self.scales.values()?.into_iter().map(power_of_two).collect(),
            Code::E2m1 => return Err(self.scales.error(&format!("has type {}, not U8", self.scales.encoding))),
            Code::Int4 | Code::E4m3 => self.scales.floats()?,
        };
        if scales.iter().any(|scale: &f32| scale.is_nan() || scale.abs() > LARGEST_SCALE) {
            return Err(self
                .scales
                .error(&format!("holds a scale that is not a number, or is above {LARGEST_SCALE:e}")));
        }
        if self.layout == Layout::Rows {
            return Ok(scales);
        }
        Ok(self.for_each_span(|row, span| scales[span * self.shape[0] + row]))
    }

    fn read_zeros(&self) -> Result<Vec<u8>> {
        let Some(tensor) = &self.zeros else {
            return Ok(if self.code == Code::Int4 { self.for_each_span(|_, _| MIDDLE) } else { Vec::new() });
        };
        let words: Vec<u32> = tensor.values()?;
        let (spans, row_words) = (self.spans(), self.shape[0].div_ceil(8));
        Ok(self.for_each_span(|row, span| match self.layout {
            Layout::Rows => nibble(words[row / 8 * spans + span], row % 8),
            Layout::Awq => nibble(words[span * row_words + row / 8], AWQ_PLACES[row % 8]),
            Layout::Gptq { is_first_version } => {
                // GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next.
                let ones = if is_first_version { 0x1111_1111 } else { 0 };
                nibble(words[span * row_words + row / 8].wrapping_add(ones), row % 8)
            }
        }))
    }

    /// A value for each span of each row in turn.
    fn for_each_span<T>(&self, value: impl Fn(usize, usize) -> T) -> Vec<T> {
        let spans = self.spans();
        (0..self.shape[0] * spans).map(|index| value(index / spans, index % spans)).collect()
    }

    /// The codes of `count` rows from `first` on, all of one length.
    fn read_codes(&self, first: usize, count: usize) -> Result<Vec<u8>> {
        if self.layout != Layout::Rows {
            return self.read_transposed(first, count);
        }
        let row_bytes = self.codes.bytes() / self.shape[0];
        let mut slab = vec![0; count * row_bytes];
        self.codes.read_bytes(first * row_bytes, &mut slab)?;
        // Without an early exit, this loop runs on vectors.
        if self.code == Code::E4m3 && slab.iter().fold(false, |has_nan, code| has_nan | (code & 0x7f == 0x7f)) {
            return Err(self.codes.error("holds a value that is not a finite number"));
        }
        Ok(slab)
    }

    fn read_transposed(&self, first: usize, count: usize) -> Result<Vec<u8>> {
        let row_words = self.shape[1].div_ceil(8);
        let mut slab = vec![0; count * row_words * size_of::<u32>()];
        let mut words = vec![0; count];
        for word in 0..row_words {
            if self.layout == Layout::Awq {
                self.read_awq_words(word, first, &mut words)?;
            } else {
                self.read_words(word, first, &mut words)?;
            }
            for (row, codes) in words.iter().enumerate() {
                slab.as_chunks_mut().0[row * row_words + word] = codes.to_le_bytes();
            }
        }
        Ok(slab)
    }

    /// Gathers eight inputs' codes into one word for each output from `first` on, as GPTQ has them.
    fn read_awq_words(&self, word: usize, first: usize, words: &mut [u32]) -> Result<()> {
        let mut stored = vec![0; words.len().div_ceil(8)];
        words.fill(0);
        for input in (8 * word..self.shape[1]).take(8) {
            self.read_words(input, first / 8, &mut stored)?;
            for (words, &stored) in words.chunks_mut(8).zip(&stored) {
                for (word, place) in words.iter_mut().zip(AWQ_PLACES) {
                    *word |= u32::from(nibble(stored, place)) << (input % 8 * 4);
                }
            }
        }
        Ok(())
    }

    /// A part of one row of the tensor of codes.
    fn read_words(&self, row: usize, first: usize, words: &mut [u32]) -> Result<()> {
        let start = (row * self.codes.columns() + first) * size_of::<u32>();
        self.codes.read_bytes(start, bytemuck::cast_slice_mut(words))
    }
}

fn nibble(word: u32, place: usize) -> u8 {
    (word >> (4 * place)) as u8 & 0xf
}

/// An exponent alone, as in E8M0.
fn power_of_two(biased: u8) -> f32 {
    if biased == u8::MAX { f32::NAN } else { 2f64.powi(i32::from(biased) - 127) as f32 }
}

fn value(kind: Code, code: i32) -> f32 {
    let (exponent_bits, fraction_bits) = match kind {
        Code::Int4 => return code as f32,
        Code::E2m1 => (2, 1),
        Code::E4m3 => (4, 3),
    };
    let bias = (1 << (exponent_bits - 1)) - 1;
    let exponent = (code >> fraction_bits) & ((1 << exponent_bits) - 1);
    let leading = if exponent == 0 { 0 } else { 1 << fraction_bits };
    let significand = leading | code & ((1 << fraction_bits) - 1);
    let magnitude = significand as f32 * 2f32.powi(exponent.max(1) - bias - fraction_bits);
    if code >> (exponent_bits + fraction_bits) == 0 { magnitude } else { -magnitude }
}
