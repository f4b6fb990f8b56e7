//! A layer's seven projections as four products.

use crate::architecture::Projection;
use crate::peft::Target;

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

    /// Each layer with each of its stages.
    pub fn of_layers(layers: usize) -> impl Iterator<Item = (usize, Self)> {
        (0..layers).flat_map(|layer| Self::ALL.map(|stage| (layer, stage)))
    }

    pub fn has(self, layer: usize, target: &Target) -> bool {
        target.layer == layer && self.projections().contains(&target.projection)
    }

    /// An adapter's ranks in this stage of a layer, together.
    pub fn ranks(self, layer: usize, targets: &[Target]) -> usize {
        targets.iter().filter(|target| self.has(layer, target)).map(|target| target.rank).sum()
    }

    pub fn projections(self) -> &'static [Projection] {
        match self {
            Self::Qkv => &[Projection::Query, Projection::Key, Projection::Value],
            Self::Output => &[Projection::Output],
            Self::GateUp => &[Projection::Gate, Projection::Up],
            Self::Down => &[Projection::Down],
        }
    }
}
