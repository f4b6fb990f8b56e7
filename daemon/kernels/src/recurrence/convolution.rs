//! A causal convolution of each channel alone.

use std::ops::Range;

use super::plan::States;
use crate::cpu::Cpu;
use crate::memory::Parts;
use crate::rows::Rows;
use crate::set::{compiled_for, with_vectors};

/// So that a task's history fits its thread's own memory.
pub const MOST_TAPS: usize = 64;
const TASK_CHANNELS: usize = 512;

/// Its state is its last `taps - 1` rows of input, the oldest first.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    pub taps: usize,
    /// A row of channels for each tap. The last is for the token itself.
    pub weights: &'a [f32],
    /// One for each channel, or none.
    pub bias: &'a [f32],
}

impl Convolution<'_> {
    pub(super) fn channels(self) -> usize {
        self.weights.len() / self.taps
    }

    pub(super) fn history(self) -> usize {
        (self.taps - 1) * self.channels()
    }
}

/// Some channels of one sequence's inputs.
struct Inputs<'a> {
    channels: Range<usize>,
    /// The rows before `first_row`.
    history: &'a [f32],
    rows: &'a Rows,
    first_row: usize,
    earlier: usize,
}

impl Inputs<'_> {
    /// What a row multiplies by a tap's weights.
    #[inline(always)]
    fn get(&self, row: usize, tap: usize) -> &[f32] {
        let index = row - self.first_row + tap;
        if index < self.earlier {
            return &self.history[index * self.channels.len()..][..self.channels.len()];
        }
        &self.rows.row(row + tap - self.earlier)[self.channels.clone()]
    }
}

impl Cpu {
    pub(super) fn convolve(&mut self, states: &States, convolution: Convolution, input: &Rows, output: &mut Rows) {
        let (width, earlier) = (convolution.channels(), convolution.taps - 1);
        assert!(width <= output.width);
        let (parts, vectors) = (width.div_ceil(TASK_CHANNELS), self.packing.vectors);
        let (stride, output) = (output.stride, Parts::new(&mut output.values));
        self.threads.run(states.sequences() * parts, &|task, scratch| {
            let (sequence, first) = (task / parts, task % parts * TASK_CHANNELS);
            let channels = first..width.min(first + TASK_CHANNELS);
            let history = &mut scratch[..earlier * channels.len()];
            for (tap, values) in history.chunks_mut(channels.len()).enumerate() {
                // SAFETY: only this task has these channels of this sequence.
                unsafe { states.read(sequence, tap * width + first, values) };
            }
            let inputs = Inputs { channels, history, rows: input, first_row: states.rows(sequence).start, earlier };
            for (rows, blocks) in states.saves(sequence) {
                for row in rows.clone() {
                    // SAFETY: as above, and no other sequence has this row.
                    let sums = unsafe { output.part(row * stride + first..row * stride + inputs.channels.end) };
                    with_vectors!(vectors, |s| compiled_for!(s, convolve_row(convolution, &inputs, row, sums)));
                }
                for tap in 0..earlier {
                    // SAFETY: as above.
                    unsafe { states.write(blocks, tap * width + first, inputs.get(rows.end, tap)) };
                }
            }
        });
    }
}

#[inline(always)]
fn convolve_row(convolution: Convolution, inputs: &Inputs, row: usize, sums: &mut [f32]) {
    match convolution.bias.get(inputs.channels.clone()) {
        Some(bias) => sums.copy_from_slice(bias),
        None => sums.fill(0.0),
    }
    for (tap, weights) in convolution.weights.chunks_exact(convolution.channels()).enumerate() {
        for (sum, (weight, value)) in
            sums.iter_mut().zip(weights[inputs.channels.clone()].iter().zip(inputs.get(row, tap)))
        {
            *sum += weight * value;
        }
    }
}
