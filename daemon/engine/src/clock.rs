//! A hybrid logical clock: the wall clock, except that it never repeats, and never lags a time that it has been told.
//! It orders requests and calls to forget across replicas whose wall clocks differ.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::SystemTime;

use kvlodge_cache::{LATEST_TIMESTAMP, Timestamp};

#[derive(Default)]
pub(crate) struct Clock(AtomicU64);

impl Clock {
    pub fn now(&self) -> Timestamp {
        let wall = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        self.observe(wall.as_micros() as Timestamp);
        self.0.fetch_add(1, SeqCst) + 1
    }

    pub fn observe(&self, time: Timestamp) {
        self.0.fetch_max(time.min(LATEST_TIMESTAMP), SeqCst);
    }
}
