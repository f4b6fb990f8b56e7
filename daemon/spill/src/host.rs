//! What the spill asks of its machine besides files.

use std::path::Path;
use std::time::SystemTime;

/// A test can neither set the clock nor mount a volume, so it gives its own.
pub trait Host: Send + Sync {
    fn wall_clock(&self) -> SystemTime;

    /// `None` if the file system does not say.
    fn free_bytes(&self, volume: &Path) -> Option<u64>;
}

pub struct ThisHost;

impl Host for ThisHost {
    fn wall_clock(&self) -> SystemTime {
        SystemTime::now()
    }

    fn free_bytes(&self, volume: &Path) -> Option<u64> {
        let statistics = rustix::fs::statvfs(volume).ok()?;
        let has_size = statistics.f_blocks > 0;
        has_size.then(|| statistics.f_bavail.saturating_mul(statistics.f_frsize))
    }
}
