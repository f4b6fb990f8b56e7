//! A model's weights, packed for one kernel set.

use kvlodge_kernels::{Arena, Experts, Matrix, Packing, gated_row};

use crate::decoder::Linear;
use crate::error::{Error, Result};
use crate::weights::{Loader, StoredExperts, StoredLinear, StoredWeights};

pub(super) struct PackedExperts {
    /// A row for each expert.
    pub router: Vec<f32>,
    pub experts: Experts,
}

pub(super) struct Packer {
    packing: Packing,
    arena: Arena,
}

impl Packer {
    pub fn new(packing: Packing, stored: &StoredWeights) -> Result<Self> {
        let bytes = |stored: &StoredLinear| Matrix::bytes(packing, [packed_rows(stored.linear), stored.linear.inputs]);
        let dense: usize = stored.tables().chain(&stored.linears).map(bytes).sum();
        let experts = stored.experts.iter().flat_map(|experts| experts.gate_ups().chain(experts.downs()));
        let in_experts: usize = experts.map(|stored| bytes(&stored)).sum();
        Ok(Self { packing, arena: Arena::new(dense + in_experts).map_err(Error::memory)? })
    }
}

impl Loader for Packer {
    type Matrix = Matrix;
    type Gain = Vec<f32>;
    type Experts = PackedExperts;

    fn matrix(&self, stored: &StoredLinear) -> Result<Matrix> {
        let linear = stored.linear;
        let mut matrix = Matrix::new(self.packing, [packed_rows(linear), linear.inputs], &self.arena);
        stored.bands(|first, band| {
            for (output, values) in (first..).zip(band.chunks(linear.inputs)) {
                matrix.set_row(packed_row(linear, output), values);
            }
            Ok(())
        })?;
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
        Ok(PackedExperts { router: stored.router.weights[0].floats()?, experts: Experts { gate_up, down } })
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
