//! Weights that follow from their names, by which a machine is proved with no files.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::tensor::{Data, StoredTensor};
use crate::{Checkpoint, Encoding, Result};

/// Has every tensor, in any shape.
pub struct Generated;

impl Checkpoint for Generated {
    fn has_optional(&self, _: &str) -> bool {
        false
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>> {
        let mut seed = DefaultHasher::new();
        name.hash(&mut seed);
        // A wider matrix gets smaller values, as in a trained model. Powers of two keep them exact in bf16.
        let inputs = shape.last().copied().unwrap_or(1);
        let halvings = (inputs / 512).max(1).ilog2() / 2;
        let is_gain = name.contains("norm") && name.ends_with("weight");
        let noise = Noise { seed: seed.finish(), centre: f32::from(is_gain), step: 1.0 / (2048 << halvings) as f32 };
        Ok(StoredTensor::new(name, shape, Encoding::F32, Data::Generated(noise), 0))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Noise {
    seed: u64,
    centre: f32,
    step: f32,
}

impl Noise {
    pub fn fill(self, offset: u64, bytes: &mut [u8]) {
        const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
        for (index, bytes) in (offset / 4..).zip(bytes.as_chunks_mut().0) {
            let mixed = (self.seed ^ index).wrapping_mul(MIXER);
            let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(MIXER);
            *bytes = (self.centre + f32::from((mixed >> 56) as i8) * self.step).to_le_bytes();
        }
    }
}
