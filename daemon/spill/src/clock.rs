//! The time by which blocks age, in milliseconds since 1970.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Instant, SystemTime};

use crate::host::Host;

pub fn millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// Follows the wall clock forward, as after a suspension, and keeps its own pace when that is set back.
pub struct Clock {
    host: Arc<dyn Host>,
    started: Instant,
    /// The latest time that the wall clock has implied for `started`.
    origin: AtomicU64,
}

impl Clock {
    pub fn new(host: Arc<dyn Host>) -> Self {
        Self { host, started: Instant::now(), origin: AtomicU64::new(0) }
    }

    pub fn now(&self) -> u64 {
        let wall = self.wall();
        let running = self.started.elapsed().as_millis() as u64;
        self.origin.fetch_max(wall.saturating_sub(running), Relaxed);
        self.origin.load(Relaxed) + running
    }

    /// How far the wall clock has been set back.
    pub fn lead(&self) -> u64 {
        self.now().saturating_sub(self.wall())
    }

    fn wall(&self) -> u64 {
        millis(self.host.wall_clock())
    }
}
