//! The results, as they are written to JSON. What the server did not report is `null`, never zero.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::admin::Reading;
use crate::client::{Client, Reply};
use crate::workloads::{Kind, Sizes, Workload};

#[derive(Serialize)]
pub struct Report {
    pub url: String,
    pub model: String,
    settings: Sizes,
    /// Each workload's cold result, and then its warm one.
    pub results: Vec<Row>,
    /// Empty without an admin address.
    pub memory: Vec<Memory>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cache {
    Cold,
    Warm,
}

impl Cache {
    pub fn name(self) -> &'static str {
        if self == Self::Cold { "cold" } else { "warm" }
    }
}

/// Counts are sums over the requests.
#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub workload: Workload,
    pub cache: Cache,
    pub requests: usize,
    pub prompt_tokens: u64,
    pub cached_tokens: Option<u64>,
    output_tokens: u64,
    pub first_token_ms: Spread,
    pub prompt_tokens_per_second: f64,
    /// `None` where only first tokens were asked for.
    pub output_tokens_per_second: Option<f64>,
    /// How many requests gave each.
    pub miss_reasons: BTreeMap<String, usize>,
}

#[derive(Serialize)]
pub struct Spread {
    pub median: f64,
    pub p95: f64,
}

#[derive(Serialize)]
pub struct Memory {
    #[serde(flatten)]
    pub workload: Workload,
    pub capacity_bytes: u64,
    /// After the workload.
    pub retained_bytes: u64,
    /// During the workload. `None` if the replica restarted.
    pub evicted_blocks: Option<u64>,
}

impl Report {
    pub fn new(client: &Client, settings: &Sizes) -> Self {
        let refused = "The server refuses `ignore_eos`, so answers may be shorter than asked for.";
        Self {
            url: client.address(),
            model: client.model.clone(),
            settings: settings.clone(),
            results: Vec::new(),
            memory: Vec::new(),
            notes: (!client.ignores_eos).then(|| refused.to_owned()).into_iter().collect(),
        }
    }

    /// Says where the results do not mean what their labels suggest.
    pub fn add_warnings(&mut self) {
        if self.results.iter().any(|row| row.cached_tokens.is_none()) {
            self.notes.push(
                "Reuse is unknown where the server reports no cached tokens (`usage.prompt_tokens_details.cached_tokens`). \
                 The times are measured all the same."
                    .into(),
            );
        }
        let meant_to_hit = |row: &&Row| row.cache == Cache::Warm && row.workload.kind != Kind::ChangingFirstLine;
        for row in self.results.iter().filter(meant_to_hit) {
            let prefixes = u64::from(row.workload.prefix_tokens) * row.requests as u64;
            if row.cached_tokens.is_some_and(|cached| cached < prefixes / 2) {
                self.notes.push(format!("The server reused less than half of the warm prefix of {}.", row.workload));
            }
        }
    }
}

impl Row {
    /// `elapsed` is the time during which any of the requests was running.
    pub fn new(workload: Workload, cache: Cache, replies: &[Reply], elapsed: Duration) -> Self {
        let prompt_tokens = replies.iter().map(|reply| reply.prompt_tokens).sum();
        let output_tokens = replies.iter().map(|reply| reply.output_tokens).sum();
        let per_second = |tokens: u64| tokens as f64 / elapsed.as_secs_f64();
        let mut miss_reasons = BTreeMap::new();
        for reason in replies.iter().filter_map(|reply| reply.miss_reason.clone()) {
            *miss_reasons.entry(reason).or_default() += 1;
        }
        Self {
            workload,
            cache,
            requests: replies.len(),
            prompt_tokens,
            cached_tokens: replies.iter().map(|reply| reply.cached_tokens).sum(),
            output_tokens,
            first_token_ms: Spread::of(replies.iter().map(|reply| reply.first_token.as_secs_f64() * 1000.0).collect()),
            prompt_tokens_per_second: per_second(prompt_tokens),
            output_tokens_per_second: (output_tokens > replies.len() as u64).then(|| per_second(output_tokens)),
            miss_reasons,
        }
    }

    pub fn percent_reused(&self) -> Option<f64> {
        Some(100.0 * self.cached_tokens? as f64 / self.prompt_tokens.max(1) as f64)
    }
}

impl Spread {
    /// The p95 is by nearest rank, so it is the slowest of fewer than 20 values.
    fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let count = values.len();
        Self {
            median: values[(count - 1) / 2].midpoint(values[count / 2]),
            p95: values[(count * 95).div_ceil(100) - 1],
        }
    }
}

impl Memory {
    pub fn new(workload: Workload, before: &Reading, after: &Reading) -> Self {
        Self {
            workload,
            capacity_bytes: after.capacity_bytes,
            retained_bytes: after.retained_bytes,
            evicted_blocks: after.evicted_blocks.checked_sub(before.evicted_blocks),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Spread;

    #[test]
    fn a_spread_is_the_median_and_the_nearest_rank() {
        for (count, median, p95) in [(1, 1.0, 1.0), (4, 2.5, 4.0), (5, 3.0, 5.0), (20, 10.5, 19.0), (101, 51.0, 96.0)] {
            let spread = Spread::of((1..=count).rev().map(f64::from).collect());
            assert_eq!((spread.median, spread.p95), (median, p95));
        }
    }
}
