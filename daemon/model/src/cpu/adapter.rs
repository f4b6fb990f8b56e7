//! An adapter's weights, packed for one kernel set.

use kvlodge_kernels::{Arena, Matrix, Packing, Update};

use super::weights::{packed_row, packed_rows};
use crate::decoder::{Decoder, Linear};
use crate::error::{Error, Result};
use crate::lora::{self, FusedUpdate, Target};

pub(crate) struct CpuAdapter {
    pub(super) packing: Packing,
    /// For each of the decoder's products.
    pub(super) updates: Vec<Option<Update>>,
}

impl CpuAdapter {
    pub fn size(decoder: &Decoder, packing: Packing, targets: impl Iterator<Item = Target>) -> usize {
        let ranks = lora::fused_ranks(decoder, targets, 1);
        let shapes = decoder.linears.iter().zip(ranks).flat_map(|(linear, ranks)| shapes(linear, ranks));
        shapes.map(|shape| Matrix::bytes(packing, shape)).sum()
    }

    pub fn new(decoder: &Decoder, packing: Packing, updates: &[lora::Update]) -> Result<Self> {
        let bytes = Self::size(decoder, packing, updates.iter().map(|update| update.target));
        let arena = Arena::new(bytes).map_err(Error::memory)?;
        let pack = |linear: &Linear, fused: FusedUpdate| {
            let [mut down, mut up] = shapes(linear, fused.ranks).map(|shape| Matrix::new(packing, shape, &arena));
            for (row, values) in fused.down.chunks(linear.inputs).enumerate() {
                down.set_row(row, values);
            }
            for (output, values) in fused.up.chunks(fused.ranks).enumerate() {
                up.set_row(packed_row(linear, output), values);
            }
            Update { down, up }
        };
        let fused = decoder.linears.iter().zip(lora::fuse(decoder, updates, 1));
        Ok(Self { packing, updates: fused.map(|(linear, fused)| fused.map(|fused| pack(linear, fused))).collect() })
    }
}

/// Of `down` and `up`.
fn shapes(linear: &Linear, ranks: usize) -> [[usize; 2]; 2] {
    [[ranks, linear.inputs], [packed_rows(linear), ranks]]
}
