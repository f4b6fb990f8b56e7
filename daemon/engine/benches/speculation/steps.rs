//! The sizes of decoding steps, and what each size costs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kvlodge_backend::{Backend, BlockId, Run, Shape, Token};

const SAMPLES: usize = 15;

/// Each stream has one row, and each guess one more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Step {
    pub streams: usize,
    pub rows: usize,
}

impl Step {
    /// The steps in which streams that start together get these numbers of tokens, one at a time.
    pub fn without_guesses(tokens: &[usize]) -> impl Iterator<Item = Self> {
        let running = (0..).map(|step| tokens.iter().filter(|count| **count > step).count());
        running.take_while(|streams| *streams > 0).map(|streams| Self { streams, rows: streams })
    }

    fn runs(self, context: usize, shape: Shape) -> Vec<Run> {
        let blocks = (context + self.rows).div_ceil(shape.block_size);
        let run = |stream: usize| {
            let rows = (self.rows + stream) / self.streams;
            let blocks = (stream * blocks..).take(blocks).map(|block| block as BlockId).collect();
            Run { tokens: (0..rows as Token).collect(), start: context, blocks, logit_rows: rows, ..Run::default() }
        };
        (0..self.streams).map(run).collect()
    }
}

/// The median time of each size of step.
pub struct Costs(BTreeMap<Step, Duration>);

impl Costs {
    /// Every stream has `context` tokens of its own. The sizes take turns, so that a slow spell hits all alike.
    pub fn measure(backend: &mut dyn Backend, context: usize, steps: impl Iterator<Item = Step>) -> Self {
        let shape = backend.shape();
        // Memory that was never written is one page of zeros, which is too cheap to read.
        (1..shape.blocks).for_each(|block| backend.copy(0, block as BlockId, shape.block_size).unwrap());
        let mut samples: BTreeMap<_, _> = steps.map(|step| (step, [Duration::ZERO; SAMPLES])).collect();
        for round in 0..SAMPLES {
            for (step, times) in &mut samples {
                let (runs, started) = (step.runs(context, shape), Instant::now());
                backend.forward(&runs, &mut |_, _, _| ()).unwrap();
                times[round] = started.elapsed();
            }
        }
        Self(samples.into_iter().map(|(step, mut times)| (step, *times.select_nth_unstable(SAMPLES / 2).1)).collect())
    }

    pub fn seconds(&self, steps: &[Step]) -> f64 {
        steps.iter().map(|step| self.0[step].as_secs_f64()).sum()
    }
}
