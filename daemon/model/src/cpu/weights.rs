//! A model's weights, packed for one kernel set.

use kvlodge_kernels::{Arena, Experts, Matrix, Packing, gated_row};

use super::packed::PackedFile;
use super::parts::Part;
use crate::decoder::Linear;
use crate::error::{Error, Result};
use crate::weights::{Loader, StoredExperts, StoredLinear, StoredWeights};

pub(crate) struct PackedExperts {
    /// A row for each expert.
    pub router: Vec<f32>,
    /// One for each expert, or none.
    pub router_bias: Vec<f32>,
    pub experts: Experts,
}

pub(crate) struct Packer {
    packing: Packing,
    arena: Arena,
    /// What an earlier start packed.
    pub(super) kept: Option<PackedFile>,
}

impl Packer {
    pub fn new(packing: Packing, stored: &StoredWeights) -> Result<Self> {
        Self::with_room(packing, Self::bytes(packing, stored)?)
    }

    pub(super) fn with_room(packing: Packing, bytes: usize) -> Result<Self> {
        Ok(Self { packing, arena: Arena::new(bytes).map_err(Error::memory)?, kept: None })
    }

    /// The size of the arena, which holds all matrices.
    pub fn bytes(packing: Packing, stored: &StoredWeights) -> Result<usize> {
        stored.matrices_and_experts().map(|matrix| Self::matrix_bytes(packing, &matrix)).sum()
    }

    pub(super) fn matrix_bytes(packing: Packing, stored: &StoredLinear) -> Result<usize> {
        Ok(Part::all_of(stored)?.iter().map(|part| part.bytes(stored, packing)).sum())
    }

    /// `expert` is 0 for a product that belongs to none.
    fn pack(&self, stored: &StoredLinear, expert: usize) -> Result<Matrix> {
        let linear = stored.linear;
        let restore = |matrix: &mut Matrix| self.kept.as_ref().is_some_and(|kept| kept.restore(linear, expert, matrix));
        let parts = Part::all_of(stored)?.into_iter().map(|part| part.load(stored, self.packing, &self.arena, restore));
        let mut matrix = Matrix::joined(parts.collect::<Result<_>>()?, &self.arena);
        for (output, bias) in stored.bias()?.into_iter().enumerate() {
            matrix.set_bias(packed_row(linear, output), bias);
        }
        Ok(matrix)
    }
}

impl Loader for Packer {
    type Matrix = Matrix;
    type Gain = Vec<f32>;
    type Experts = PackedExperts;

    fn matrix(&self, stored: &StoredLinear) -> Result<Matrix> {
        self.pack(stored, 0)
    }

    fn gain(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn experts(&self, stored: &StoredExperts) -> Result<PackedExperts> {
        let pack = |(expert, stored)| self.pack(&stored, expert);
        let gate_up = stored.gate_ups().enumerate().map(pack).collect::<Result<_>>()?;
        let down = stored.downs().enumerate().map(pack).collect::<Result<_>>()?;
        Ok(PackedExperts {
            router: stored.router.weights[0].floats()?,
            router_bias: stored.router.bias()?,
            experts: Experts { gate_up, down },
        })
    }
}

/// The row of a packed matrix that gives one of a product's outputs.
pub(super) fn packed_row(linear: &Linear, output: usize) -> usize {
    if !linear.is_gated {
        return linear.column(output);
    }
    let half = linear.outputs() / 2;
    gated_row(output % half, output >= half)
}

pub(super) fn packed_rows(linear: &Linear) -> usize {
    if linear.is_gated { packed_row(linear, linear.outputs() - 1) + 1 } else { linear.outputs() }
}
