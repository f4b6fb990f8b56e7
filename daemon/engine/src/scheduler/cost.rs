//! How long a step takes, learned from the steps that have run.
//!
//! The time is a sum of terms, each an amount of work times its price. A Kalman filter follows the logarithms of the
//! prices. So they stay positive, every error is a relative one, and a term that recent steps hardly had keeps its
//! ratio to the others.

use std::array::from_fn;
use std::time::Duration;

use kvlodge_backend::Run;

const TERMS: usize = 5;
/// Paid once a step: reading the weights, and starting the kernels.
const STEP: usize = 0;
const ROW: usize = 1;
const LOGIT_ROW: usize = 2;
/// Paid by each row, for each position before it.
const ATTENDED: usize = 3;
/// Paid once by each run, for each position before it.
const LOADED: usize = 4;

/// The standard deviations of a logarithm: of a step's time, of one price before any step, and of all prices together.
const NOISE: f64 = 0.2;
const PRICE_DOUBT: f64 = 0.7;
const SPEED_DOUBT: f64 = 3.0;
/// How far each step moves the filter's doubts back to those, so that it follows a machine that changes.
const FORGETTING: f64 = 0.0005;
/// A step that is off by more standard deviations than this is an outlier.
const OUTLIER: f64 = 3.0;
/// So is one that takes about twice as long as expected, however much the prices are in doubt.
const SLOW_OUTLIER: f64 = OUTLIER * NOISE;
/// So many outliers in a row, all slow or all fast, mean that the model is wrong.
const OUTLIERS_TO_BELIEVE: usize = 3;
/// No price gets further than this factor from its first guess, in units of a row.
const MOST_CORRECTION: f64 = 200.0;

type Terms = [f64; TERMS];

/// All times are in seconds.
pub(super) struct CostModel {
    prices: Terms,
    /// In units of a row.
    first_guess: Terms,
    covariance: [Terms; TERMS],
    /// What is left of the errors of the latest steps, while those are outliers on the same side.
    outliers: Vec<f64>,
    has_measured: bool,
}

impl CostModel {
    /// Hardware that is given larger steps is taken to have more rows that are nearly free.
    pub fn new(step_tokens: usize) -> Self {
        let mut first_guess = [1.0; TERMS];
        first_guess[STEP] = (step_tokens as f64 / 32.0 - 11.0).max(5.0);
        first_guess[LOGIT_ROW] = 0.3;
        first_guess[ATTENDED] = 2e-4;
        first_guess[LOADED] = 3e-4;
        let prices = first_guess.map(|rows| rows * 1e-3);
        Self { prices, first_guess, covariance: first_covariance(), outliers: Vec::new(), has_measured: false }
    }

    /// What a step takes before its first row.
    pub fn empty_step(&self) -> f64 {
        self.prices[STEP]
    }

    /// The time between the tokens of one short stream that is alone.
    pub fn least_step(&self) -> f64 {
        self.empty_step() + self.row(0, true)
    }

    /// What a run that begins at this position adds to a step, besides its rows.
    pub fn run(&self, start: usize) -> f64 {
        self.prices[LOADED] * start as f64
    }

    pub fn row(&self, position: usize, has_logits: bool) -> f64 {
        let logits = if has_logits { self.prices[LOGIT_ROW] } else { 0.0 };
        self.prices[ROW] + self.prices[ATTENDED] * position as f64 + logits
    }

    pub fn measure(&mut self, runs: &[Run], took: Duration) {
        let amounts = amounts(runs);
        let parts: Terms = from_fn(|term| amounts[term] * self.prices[term]);
        let expected: f64 = parts.iter().sum();
        let shares = parts.map(|part| part / expected);
        let error = (took.as_secs_f64().max(1e-9) / expected).ln();
        if !self.has_measured {
            self.has_measured = true;
            return self.rescale(error);
        }
        self.forget();
        let links = self.covariance.map(|row| dot(&row, &shares));
        let variance = dot(&links, &shares) + NOISE * NOISE;
        let is_outlier = error.abs() > OUTLIER * variance.sqrt() || error > SLOW_OUTLIER;
        let gains = links.map(|link| link / variance);
        if is_outlier {
            return self.note_outlier(error, &gains, &shares);
        }
        self.outliers.clear();
        for (row, gain) in self.covariance.iter_mut().zip(gains) {
            *row = from_fn(|other| row[other] - gain * links[other]);
        }
        self.correct(&gains, error);
    }

    /// It counts as a small error, and settles no doubt. So a stall does little, yet a rare kind of step is learned.
    fn note_outlier(&mut self, error: f64, gains: &Terms, shares: &Terms) {
        self.outliers.retain(|earlier| earlier.signum() == error.signum());
        self.outliers.push(error);
        if self.outliers.len() == OUTLIERS_TO_BELIEVE {
            // A disturbance only ever slows a step, so the fastest says the most.
            let fastest = self.outliers.drain(..).fold(f64::INFINITY, f64::min);
            return self.rescale(fastest);
        }
        let small_error = error.clamp(-NOISE, NOISE);
        self.correct(gains, small_error);
        let corrected = small_error * dot(gains, shares);
        self.outliers.iter_mut().for_each(|left| *left -= corrected);
    }

    fn correct(&mut self, gains: &Terms, error: f64) {
        self.prices = from_fn(|term| self.prices[term] * (gains[term] * error).exp());
        self.bound_prices();
    }

    /// Moves all prices together, and doubts each of them again.
    fn rescale(&mut self, error: f64) {
        self.prices = self.prices.map(|price| price * error.exp());
        self.covariance = first_covariance();
    }

    fn forget(&mut self) {
        for (row, first) in self.covariance.iter_mut().zip(first_covariance()) {
            *row = from_fn(|term| row[term] + FORGETTING * (first[term] - row[term]));
        }
    }

    fn bound_prices(&mut self) {
        let row = self.prices[ROW];
        for (price, rows) in self.prices.iter_mut().zip(self.first_guess) {
            *price = price.clamp(row * rows / MOST_CORRECTION, row * rows * MOST_CORRECTION);
        }
    }
}

fn amounts(runs: &[Run]) -> Terms {
    let mut amounts = [0.0; TERMS];
    amounts[STEP] = 1.0;
    for run in runs {
        let rows = run.tokens.len() as f64;
        let start = run.start as f64;
        amounts[ROW] += rows;
        amounts[LOGIT_ROW] += run.logit_rows as f64;
        amounts[ATTENDED] += rows * (start + (rows - 1.0) / 2.0);
        amounts[LOADED] += start;
    }
    amounts
}

fn first_covariance() -> [Terms; TERMS] {
    let own = |row: usize, column: usize| if row == column { PRICE_DOUBT * PRICE_DOUBT } else { 0.0 };
    from_fn(|row| from_fn(|column| SPEED_DOUBT * SPEED_DOUBT + own(row, column)))
}

fn dot(a: &Terms, b: &Terms) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
