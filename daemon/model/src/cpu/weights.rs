//! A model's weights, packed for one kernel set.

use kvlodge_kernels::{Arena, Experts, Matrix, Packing, gated_row};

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
}

impl Packer {
    pub fn new(packing: Packing, stored: &StoredWeights) -> Result<Self> {
        Ok(Self { packing, arena: Arena::new(Self::bytes(packing, stored)?).map_err(Error::memory)? })
    }

    /// The size of the arena, which holds all matrices.
    pub fn bytes(packing: Packing, stored: &StoredWeights) -> Result<usize> {
        let mut bytes = 0;
        for matrix in stored.matrices_and_experts() {
            bytes += Part::all_of(&matrix)?.iter().map(|part| part.bytes(&matrix, packing)).sum::<usize>();
        }
        Ok(bytes)
    }
}

impl Loader for Packer {
    type Matrix = Matrix;
    type Gain = Vec<f32>;
    type Experts = PackedExperts;

    fn matrix(&self, stored: &StoredLinear) -> Result<Matrix> {
        let linear = stored.linear;
        let parts = Part::all_of(stored)?.into_iter().map(|part| part.load(stored, self.packing, &self.arena));
        let mut matrix = Matrix::joined(parts.collect::<Result<_>>()?, &self.arena);
        for (output, bias) in stored.bias()?.into_iter().enumerate() {
            matrix.set_bias(packed_row(linear, output), bias);
        }
        Ok(matrix)
    }

    fn gain(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn experts(&self, stored: &StoredExperts) -> Result<PackedExperts> {
        let gate_up = stored.gate_ups().map(|stored| self.matrix(&stored)).collect::<Result<_>>()?;
        let down = stored.downs().map(|stored| self.matrix(&stored)).collect::<Result<_>>()?;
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
        return output;
    }
    let half = linear.outputs() / 2;
    gated_row(output % half, output >= half)
}

pub(super) fn packed_rows(linear: &Linear) -> usize {
    packed_row(linear, linear.outputs() - 1) + 1
}
