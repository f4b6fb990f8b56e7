//! A model's weights, packed for one kernel set.

use kvlodge_kernels::{Arena, Matrix, Packing};

use super::layout::fused_row;
use crate::error::{Error, Result};
use crate::stage::Stage;
use crate::weights::{Gains, Stored, Weights};

pub(super) struct Layer {
    pub gains: Gains,
    /// One for each [`Stage`].
    pub matrices: Vec<Matrix>,
}

pub(super) struct Packed {
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub final_gain: Vec<f32>,
    /// None when the embedding is also the head.
    pub head: Option<Matrix>,
}

impl Packed {
    pub fn load(weights: Weights, packing: Packing, threads: usize) -> Result<Self> {
        let (architecture, embedding, head) = (weights.architecture, weights.embedding(), weights.head());
        let layer_bytes: usize = Stage::ALL.iter().map(|stage| Matrix::bytes(packing, stage.shape(architecture))).sum();
        let table_bytes = Matrix::bytes(packing, embedding.shape) * (1 + usize::from(head.is_some()));
        let arena = Arena::new(architecture.layers() * layer_bytes + table_bytes).map_err(Error::memory)?;
        let loader = &Loader { weights, packing, arena };

        let indices: Vec<usize> = (0..architecture.layers()).collect();
        std::thread::scope(|scope| {
            let share =
                |indices: &[usize]| indices.iter().map(|&index| loader.layer(index)).collect::<Result<Vec<_>>>();
            let shares = indices.chunks(indices.len().div_ceil(threads));
            let shares: Vec<_> = shares.map(|indices| scope.spawn(move || share(indices))).collect();
            let (embedding, head) = (loader.table(&embedding)?, head.map(|head| loader.table(&head)).transpose()?);
            let mut layers = Vec::new();
            for share in shares {
                layers.extend(share.join().expect("packing does not panic")?);
            }
            Ok(Self { embedding, layers, final_gain: weights.final_gain()?, head })
        })
    }
}

struct Loader<'a> {
    weights: Weights<'a>,
    packing: Packing,
    arena: Arena,
}

impl Loader<'_> {
    fn table(&self, stored: &Stored) -> Result<Matrix> {
        let mut matrix = Matrix::new(self.packing, stored.shape, &self.arena);
        self.fill(&mut matrix, stored, &|row| row)?;
        Ok(matrix)
    }

    fn layer(&self, layer: usize) -> Result<Layer> {
        let matrices = Stage::ALL.iter().map(|&stage| self.stage(layer, stage)).collect::<Result<_>>()?;
        Ok(Layer { gains: self.weights.gains(layer)?, matrices })
    }

    fn stage(&self, layer: usize, stage: Stage) -> Result<Matrix> {
        let architecture = self.weights.architecture;
        let mut matrix = Matrix::new(self.packing, stage.shape(architecture), &self.arena);
        for &projection in stage.projections() {
            let place = |row| fused_row(architecture, projection, row);
            self.fill(&mut matrix, &self.weights.projection(layer, projection), &place)?;
            for (row, bias) in self.weights.bias(layer, projection)?.into_iter().flatten().enumerate() {
                matrix.set_bias(place(row), bias);
            }
        }
        Ok(matrix)
    }

    fn fill(&self, matrix: &mut Matrix, stored: &Stored, place: &dyn Fn(usize) -> usize) -> Result<()> {
        self.weights.source.bands(&stored.name, stored.shape, &mut |first, band| {
            (first..).zip(band.chunks(stored.shape[1])).for_each(|(row, values)| matrix.set_row(place(row), values));
            Ok(())
        })
    }
}
