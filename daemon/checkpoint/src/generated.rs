//! Weights that follow from their names, by which a machine is proved with no files.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::quantized::Layout;
use crate::tensor::{Data, StoredTensor};
use crate::{Checkpoint, Code, Encoding, QuantizedTensor, Result};

/// Has every tensor, in any shape.
pub struct Generated;

impl Checkpoint for Generated {
    fn has_optional(&self, _: &str) -> bool {
        false
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>> {
        // A wider matrix gets smaller values, as in a trained model. Powers of two keep them exact in bf16.
        let inputs = shape.last().copied().unwrap_or(1);
        let halvings = (inputs / 512).max(1).ilog2() / 2;
        let is_gain = name.contains("norm") && name.ends_with("weight");
        let values = Values::Floats { centre: f32::from(is_gain), step: 1.0 / (2048 << halvings) as f32 };
        Ok(noise(name, shape, Encoding::F32, values))
    }
}

/// [`Generated`], with the matrices of a decoder's layers quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GeneratedCodes {
    pub code: Code,
    /// Whether the inputs that share a scale are scattered.
    pub has_act_order: bool,
}

impl Checkpoint for GeneratedCodes {
    fn has_optional(&self, _: &str) -> bool {
        false
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>> {
        let (&[rows, columns], true) = (shape, name.contains(".layers.")) else { return Generated.tensor(name, shape) };
        let part = |suffix: &str, shape: &[usize], encoding, values| {
            noise(&format!("{name}{suffix}"), shape, encoding, values)
        };
        let near = |centre: f32| (Encoding::F32, Values::Floats { centre, step: centre / 512.0 });
        // The scales make the weights about as large as unquantized ones.
        let (block, free_bits, (encoding, scales)) = match self.code {
            Code::Int4 => ([1, 128], 0xff, near(0.007)),
            Code::E2m1 => ([1, 32], 0xff, (Encoding::U8, Values::Bytes { set: 120, free: 1 })),
            Code::E4m3 => ([128, 128], 0xf7, near(0.0005)),
        };
        let grid = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
        let row_bytes = (columns * self.code.bits()).div_ceil(8);
        let zeros = part("zeros", &[rows.div_ceil(8), grid[1]], Encoding::I32, Values::Bytes { set: 0x88, free: 0x11 });
        let groups = part("groups", &[columns], Encoding::I32, Values::Groups { inputs: columns, span: block[1] });
        let quantized = QuantizedTensor {
            code: self.code,
            shape: [rows, columns],
            block,
            layout: Layout::Rows,
            codes: part("codes", &[rows, row_bytes], Encoding::U8, Values::Bytes { set: 0, free: free_bits }),
            scales: part("scales", &grid, encoding, scales),
            zeros: (self.code == Code::Int4).then_some(zeros),
            groups: self.has_act_order.then_some(groups),
        };
        Ok(StoredTensor::of_codes(name, shape, quantized))
    }
}

fn noise(name: &str, shape: &[usize], encoding: Encoding, values: Values) -> StoredTensor<'static> {
    let mut seed = DefaultHasher::new();
    name.hash(&mut seed);
    StoredTensor::new(name, shape, encoding, Data::Generated(Noise { seed: seed.finish(), values }), 0)
}

#[derive(Clone, Copy)]
pub(crate) struct Noise {
    seed: u64,
    values: Values,
}

#[derive(Clone, Copy)]
enum Values {
    Floats {
        centre: f32,
        step: f32,
    },
    /// The bits that every byte has, and those that are random.
    Bytes {
        set: u8,
        free: u8,
    },
    /// For each input, the number of its span.
    Groups {
        inputs: usize,
        span: usize,
    },
}

impl Noise {
    pub fn fill(self, offset: u64, bytes: &mut [u8]) {
        /// Multiplying by it shuffles any count of inputs that it does not divide.
        const PRIME: u64 = 7919;
        match self.values {
            Values::Floats { centre, step } => {
                for (index, bytes) in (offset / 4..).zip(bytes.as_chunks_mut().0) {
                    *bytes = (centre + f32::from(self.byte(index) as i8) * step).to_le_bytes();
                }
            }
            Values::Bytes { set, free } => {
                (offset..).zip(bytes).for_each(|(index, byte)| *byte = set | self.byte(index) & free);
            }
            Values::Groups { inputs, span } => {
                for (index, bytes) in (offset / 4..).zip(bytes.as_chunks_mut().0) {
                    *bytes = ((index * PRIME % inputs as u64 / span as u64) as u32).to_le_bytes();
                }
            }
        }
    }

    fn byte(self, index: u64) -> u8 {
        const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = (self.seed ^ index).wrapping_mul(MIXER);
        ((mixed ^ (mixed >> 32)).wrapping_mul(MIXER) >> 56) as u8
    }
}
