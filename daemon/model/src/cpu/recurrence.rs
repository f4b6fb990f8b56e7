//! Hands a decoder's recurrent layers to the CPU kernels.

use kvlodge_backend::Run;
use kvlodge_kernels::{self as kernels, Norm, RecurrentRows, StatePlan, StateUpdate};

use super::Packer;
use crate::decoder::{Decoder, VectorId};
use crate::recurrence::{Recurrence, Scan, Stretch, Update};
use crate::step::{PASS_ROWS, Row};
use crate::weights::Loaded;

/// What the recurrent layers need for a pass.
pub(super) struct Recurrent {
    pub plan: StatePlan,
    pub rows: RecurrentRows,
}

impl Recurrent {
    /// For layers of this one's shape, and a pool of so many blocks.
    pub fn new(recurrence: &Recurrence, blocks: usize) -> std::io::Result<Self> {
        let heads = recurrence.scan.map(|scan| scan.heads);
        let rows = RecurrentRows::new(PASS_ROWS, recurrence.convolution.channels, heads)?;
        Ok(Self { plan: StatePlan::new(PASS_ROWS, blocks), rows })
    }

    pub fn plan(&mut self, rows: &[Row], runs: &[Run]) {
        self.plan.clear();
        for stretch in Stretch::all(rows, runs) {
            self.plan.add(stretch.begins_sequence(), stretch.saves());
        }
    }
}

pub(super) fn with_weights<'a>(
    recurrence: &Recurrence,
    decoder: &Decoder,
    weights: &'a Loaded<Packer>,
) -> kernels::Recurrence<'a> {
    let vector = |vector: VectorId| &weights.vectors[vector.0][..];
    let scan = |scan: Scan| kernels::Scan {
        heads: scan.heads,
        update: match scan.update {
            Update::Delta => StateUpdate::Delta,
            Update::Mamba { skip } => StateUpdate::Mamba { skip: vector(skip) },
        },
        log_rates: vector(scan.log_rates),
        step_bias: vector(scan.step_bias),
        norm: Norm { gain: &weights.norms[scan.norm.0], epsilon: decoder.norms[scan.norm.0].epsilon },
    };
    let convolution = recurrence.convolution;
    kernels::Recurrence {
        convolution: kernels::Convolution {
            taps: convolution.taps,
            weights: vector(convolution.weights),
            bias: convolution.bias.map_or(&[], vector),
        },
        scan: recurrence.scan.map(scan),
        state_start: recurrence.state_start,
    }
}
