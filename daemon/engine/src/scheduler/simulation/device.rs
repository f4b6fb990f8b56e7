//! How long steps take on hardware that is not there. Unlike the engine's model of it, it is not linear.

use std::time::Duration;

use kvlodge_backend::Run;

/// All times are in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    pub step_tokens: usize,
    /// Reading the weights, behind which the first rows' arithmetic hides.
    pub least: f64,
    pub overhead: f64,
    pub row: f64,
    pub logit_row: f64,
    /// For each row and position before it, and for each run and position before it.
    pub attended: f64,
    pub loaded: f64,
}

/// 135 million parameters on two cores.
pub const SMALL_CPU: Device = Device {
    step_tokens: 512,
    least: 7500.0,
    overhead: 3000.0,
    row: 1250.0,
    logit_row: 400.0,
    attended: 0.42,
    loaded: 0.3,
};
/// 1.7 billion on the same.
pub const LARGE_CPU: Device = Device {
    step_tokens: 512,
    least: 1e5,
    overhead: 4e4,
    row: 17_000.0,
    logit_row: 1200.0,
    attended: 1.2,
    loaded: 5.0,
};
/// 8 billion on a GPU.
pub const GPU: Device = Device {
    step_tokens: 4096,
    least: 7000.0,
    overhead: 1500.0,
    row: 27.0,
    logit_row: 2.0,
    attended: 0.0005,
    loaded: 0.04,
};

impl Device {
    pub fn time(&self, runs: &[Run]) -> Duration {
        let rows: usize = runs.iter().map(|run| run.tokens.len()).sum();
        let mut micros = self.least.max(self.overhead + self.row * rows as f64);
        for run in runs {
            let attended: usize = (run.start..run.start + run.tokens.len()).sum();
            micros += self.attended * attended as f64;
            micros += self.loaded * run.start as f64 + self.logit_row * run.logit_rows as f64;
        }
        Duration::from_secs_f64(micros / 1e6)
    }
}
