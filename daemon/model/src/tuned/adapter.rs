//! An adapter's weights, packed for one kernel set.

use kvlodge_kernels::{Arena, Matrix, Packing, Update};

use super::layout::fused_row;
use crate::architecture::Architecture;
use crate::error::{Error, Result};
use crate::peft::{self, Target};
use crate::stage::Stage;

pub(crate) struct TunedAdapter {
    pub(super) packing: Packing,
    /// For each layer and [`Stage`]. The ranks of a stage's projections lie side by side.
    pub(super) updates: Vec<[Option<Update>; 4]>,
}

impl TunedAdapter {
    pub fn size(architecture: &Architecture, packing: Packing, targets: &[Target]) -> usize {
        let stages = Stage::of_layers(architecture.layers());
        let shapes = stages.flat_map(|(layer, stage)| shapes(architecture, targets, layer, stage));
        shapes.map(|shape| Matrix::bytes(packing, shape)).sum()
    }

    pub fn new(architecture: &Architecture, packing: Packing, updates: &[peft::Update]) -> Result<Self> {
        let targets: Vec<Target> = updates.iter().map(|update| update.target).collect();
        let arena = Arena::new(Self::size(architecture, packing, &targets)).map_err(Error::memory)?;
        let fuse = |layer: usize, stage: Stage| {
            let shapes @ [[ranks, inputs], _] = shapes(architecture, &targets, layer, stage);
            let [mut down, mut up] = shapes.map(|shape| Matrix::new(packing, shape, &arena));
            let mut first = 0;
            for update in updates.iter().filter(|update| stage.has(layer, &update.target)) {
                let Target { projection, rank, .. } = update.target;
                (first..).zip(update.down.chunks(inputs)).for_each(|(row, values)| down.set_row(row, values));
                let mut widened = vec![0.0; ranks];
                for (row, values) in update.up.chunks(rank).enumerate() {
                    widened[first..first + rank].copy_from_slice(values);
                    up.set_row(fused_row(architecture, projection, row), &widened);
                }
                first += rank;
            }
            (ranks > 0).then_some(Update { down, up })
        };
        let updates = (0..architecture.layers()).map(|layer| Stage::ALL.map(|stage| fuse(layer, stage))).collect();
        Ok(Self { packing, updates })
    }
}

/// Of a stage's `down` and `up`.
fn shapes(architecture: &Architecture, targets: &[Target], layer: usize, stage: Stage) -> [[usize; 2]; 2] {
    let ranks = stage.ranks(layer, targets);
    let [outputs, inputs] = stage.shape(architecture);
    [[ranks, inputs], [outputs, ranks]]
}
