//! Layers with a recurrent state: a short convolution alone, Gated DeltaNet and Mamba-2.
//!
//! They go token by token in float32. A task copies its part of one sequence's state into its thread's own memory, takes
//! all of the sequence's rows through it, and writes it out wherever the plan says.

mod check;
mod convolution;
mod gates;
mod plan;
mod scan;

use std::io;

pub(crate) use self::check::recurrent_answer;
pub use self::convolution::{Convolution, MOST_TAPS};
pub use self::plan::StatePlan;
pub use self::scan::{Scan, StateHeads, StateUpdate};
use crate::cpu::Cpu;
use crate::kv::KvPool;
use crate::rows::Rows;

/// One layer. A row of its input has the convolution's channels, a gate for each value of the result, and then:
///
/// - with no scan, a factor for each channel;
/// - with one, a step for each value head, and for [`StateUpdate::Delta`] a strength for each.
#[derive(Clone, Copy)]
pub struct Recurrence<'a> {
    pub convolution: Convolution<'a>,
    pub scan: Option<Scan<'a>>,
    /// The first of its floats in a sequence's state: the convolution's, and then the scan's.
    pub state_start: usize,
}

/// Working memory for the layers of one shape.
pub struct RecurrentRows {
    /// The channels, and with a scan then each value head's decay and each one's weight.
    convolved: Rows,
    pub results: Rows,
}

impl RecurrentRows {
    pub fn new(rows: usize, channels: usize, heads: Option<StateHeads>) -> io::Result<Self> {
        Ok(Self {
            convolved: Rows::new(rows, channels + heads.map_or(0, |heads| 2 * heads.values))?,
            results: Rows::new(rows, heads.map_or(channels, StateHeads::value_width))?,
        })
    }
}

impl Cpu {
    /// Takes the plan's rows of `input`, which it may overwrite, through a layer. Advances and saves their states.
    pub fn recur(
        &mut self,
        plan: &StatePlan,
        layer: Recurrence,
        input: &mut Rows,
        pool: &mut KvPool,
        to: &mut RecurrentRows,
    ) {
        let (convolution, count) = (layer.convolution, plan.rows());
        let (states, channels) = (&plan.states(pool, layer.state_start), convolution.channels());
        let Some(scan) = layer.scan else {
            self.change_rows(input, count, |_, row| {
                let (values, rest) = row.split_at_mut(channels);
                gates::multiply(values, &rest[channels..]);
            });
            self.convolve(states, convolution, input, &mut to.results);
            self.change_rows(&mut to.results, count, |row, values| {
                gates::multiply(values, &input.row(row)[channels..])
            });
            return;
        };
        self.convolve(states, convolution, input, &mut to.convolved);
        self.prepare_scan(scan, input, count, &mut to.convolved);
        self.scan(states, convolution.history(), scan, &to.convolved, &mut to.results);
        self.finish_scan(scan, input, count, &mut to.results);
    }
}
