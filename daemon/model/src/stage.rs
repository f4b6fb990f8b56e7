//! A layer's seven projections as four products.

use crate::architecture::Projection;

/// The projections that take the same input, as one matrix.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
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
}
