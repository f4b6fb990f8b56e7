//! How busy a replica is.

use std::time::Duration;

const HALF_LIFE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// Prompt tokens that are yet to be computed.
    pub queued_tokens: usize,
    pub streams: usize,
    /// From [`RecentRequests::at`].
    pub recent_requests: f64,
}

impl Load {
    /// Counts a request that was sent to the replica since it last reported.
    pub fn add(&mut self, uncached_tokens: usize) {
        self.queued_tokens += uncached_tokens;
        self.recent_requests += 1.0;
    }
}

/// A count of requests in which older ones fade.
#[derive(Clone, Copy, Default)]
pub struct RecentRequests {
    requests: f64,
    since: Duration,
}

impl RecentRequests {
    pub fn count(&mut self, now: Duration) {
        *self = Self { requests: self.at(now) + 1.0, since: now };
    }

    pub fn at(&self, now: Duration) -> f64 {
        let half_lives = now.saturating_sub(self.since).div_duration_f64(HALF_LIFE);
        self.requests * 0.5f64.powf(half_lives)
    }
}
