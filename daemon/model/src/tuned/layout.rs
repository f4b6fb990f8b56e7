//! Where the CPU kernels want the rows of a stage's matrix.

use kvlodge_kernels::gated_row;

use crate::architecture::{Architecture, Projection};
use crate::stage::Stage;

impl Stage {
    /// Outputs and inputs.
    pub(super) fn shape(self, architecture: &Architecture) -> [usize; 2] {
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
