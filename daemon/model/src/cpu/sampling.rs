//! Turns many rows of logits into tokens, on all threads.

use std::ops::Range;

use kvlodge_backend::{Chooser, Pick, Picked, Sampler};
use kvlodge_kernels::{Cpu, Rows};
use parking_lot::Mutex;

use crate::step::Row;

/// Holds buffers that are reused from step to step.
#[derive(Default)]
pub(super) struct Sampling {
    /// Those that no thread is using.
    samplers: Mutex<Vec<Sampler>>,
    /// For each run, its rows that the chooser has not heard of.
    waiting: Vec<Range<usize>>,
    jobs: Vec<Job>,
}

struct Job {
    row: usize,
    pick: Pick,
    picked: Option<Picked>,
}

impl Sampling {
    /// Works in rounds, so that the chooser has a run's drawn token before it is asked about the next: a grammar's mask
    /// depends on it, and a wrong guess makes the later rows useless.
    pub fn choose(&mut self, cpu: &mut Cpu, rows: &[Row], logits: &Rows, chooser: &mut dyn Chooser) {
        self.waiting.clear();
        let mut first = 0;
        for of_one_run in rows.chunk_by(|a, b| a.run == b.run) {
            self.waiting.push(first..first + of_one_run.len());
            first += of_one_run.len();
        }
        while self.waiting.iter().any(|rows| !rows.is_empty()) {
            self.ask(rows, chooser);
            let samplers = &self.samplers;
            cpu.each_chunk(&mut self.jobs, 1, |_, jobs| {
                let mut sampler = samplers.lock().pop().unwrap_or_default();
                for job in jobs {
                    job.picked = sampler.pick(logits.row(job.row), &job.pick);
                }
                samplers.lock().push(sampler);
            });
            for Job { row, picked, .. } in self.jobs.drain(..) {
                chooser.take(rows[row].run, rows[row].position, picked);
            }
        }
    }

    /// Makes jobs of each run's rows, up to the first whose token is drawn.
    fn ask(&mut self, rows: &[Row], chooser: &mut dyn Chooser) {
        for waiting in &mut self.waiting {
            for row in waiting {
                let Some(pick) = chooser.pick(rows[row].run, rows[row].position) else { continue };
                let is_drawn = pick.given.is_none();
                self.jobs.push(Job { row, pick, picked: None });
                if is_drawn {
                    break;
                }
            }
        }
    }
}
