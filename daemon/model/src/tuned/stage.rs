//! A layer's seven projections as four products.

use kvlodge_kernels::gated_row;

use crate::architecture::{Architecture, Projection};

/// The projections that take the same input, as one matrix.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Qkv,
    Output,
    GateUp,
    Down,
}

impl Stage {
    pub const ALL: [Self; 4] = [Self::Qkv, Self::Output, Self::GateUp, Self::Down];

    pub fn projections(self) -> &'static [Projection] {
        match self {
            Self::Qkv => &[Projection::Query, Projection::Key, Projection::Value],
            Self::Output => &[Projection::Output],
            Self::GateUp => &[Projection::Gate, Projection::Up],
            Self::Down => &[Projection::Down],
        }
    }

    /// Outputs and inputs.
    pub fn shape(self, architecture: &Architecture) -> [usize; 2] {
        let last = self.projections()[self.projections().len() - 1];
        let [outputs, inputs] = architecture.shape(last);
        [fused_row(architecture, last, outputs - 1) + 1, inputs]
    }
}

/// Where a projection's row is in its stage's matrix.
pub(super) fn fused_row(architecture: &Architecture, projection: Projection, row: usize) -> usize {
    let Architecture { heads, kv_heads, head_size, .. } = *architecture;
    match projection {
        Projection::Query | Projection::Output | Projection::Down => row,
        Projection::Key => heads * head_size + row,
        Projection::Value => (heads + kv_heads) * head_size + row,
        Projection::Gate | Projection::Up => gated_row(row, projection == Projection::Up),
    }
}
