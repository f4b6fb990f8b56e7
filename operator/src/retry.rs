//! How long to wait after a failure. Each delay has jitter, so that what failed together is not tried together.

use std::collections::HashMap;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use parking_lot::Mutex;

use crate::cluster::Key;

const FIRST: Duration = Duration::from_millis(500);
/// A change to a resource or its Secrets is acted on at once, however long its delay has grown.
const LONGEST_FOR_RECONCILE: Duration = Duration::from_secs(30);
/// After an outage of the API server, a revoked key works for this long. kube's own back-off grows to a minute.
pub const LONGEST_FOR_WATCH: Duration = Duration::from_secs(8);

/// Delays that double.
pub struct Backoff {
    delays: ExponentialBackoff,
    longest: Duration,
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Self {
        // Jitter adds up to as much again.
        let delays = ExponentialBuilder::new().with_min_delay(FIRST).with_max_delay(longest / 2).with_jitter();
        Self { delays: delays.without_max_times().build(), longest }
    }

    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().unwrap_or(self.longest)
    }
}

/// The back-off of each resource whose last reconcile failed.
#[derive(Default)]
pub struct Retries(Mutex<HashMap<Key, Backoff>>);

impl Retries {
    pub fn after_failure(&self, key: Key) -> Duration {
        self.0.lock().entry(key).or_insert_with(|| Backoff::up_to(LONGEST_FOR_RECONCILE)).next_delay()
    }

    pub fn forget(&self, key: &Key) {
        self.0.lock().remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{Kind, key};

    #[test]
    fn delays_grow_to_a_bound_for_each_resource_until_it_succeeds() {
        let retries = Retries::default();
        let model = |name| key(Kind::InferenceModel, "team", name);
        let delays: Vec<_> = (0..100).map(|_| retries.after_failure(model("failing"))).collect();
        assert!(delays[..5].is_sorted() && delays[0] <= 2 * FIRST, "{delays:?}");
        let longest = LONGEST_FOR_RECONCILE / 2..=LONGEST_FOR_RECONCILE;
        assert!(delays[5..].iter().all(|delay| longest.contains(delay)), "{delays:?}");
        assert!(delays[5..].iter().any(|delay| *delay != delays[5]), "there is no jitter");

        assert!(retries.after_failure(model("other")) <= 2 * FIRST);
        retries.forget(&model("failing"));
        assert!(retries.after_failure(model("failing")) <= 2 * FIRST);
    }
}
