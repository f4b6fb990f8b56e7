//! What must be gone at the end of a soak, and what must not have grown.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::fleet::Fleet;
use super::policy::{POOL_BLOCKS, Policy};
use crate::{Daemon, eventually};

const ALLOWED_GROWTH_KIB: u64 = 16 << 10;
/// What a daemon may hold besides its weights and pool.
const WORKING_BYTES: u64 = 250 << 20;
/// Its ports, and a few connections for each client and for its peer.
const OPEN_FILES: usize = 100;
const SAMPLES: u32 = 12;

pub fn check_blocks(fleet: &mut Fleet) {
    fleet.edit(Policy::forget_everything);
    for replica in fleet.replicas() {
        replica.until_idle();
        eventually("every block to be free", || {
            let report = replica.cache();
            (report["free_bytes"] == report["pool_bytes"]).then_some(())
        });
        assert!(!replica.log().contains("panicked"));
    }
    eventually("every spilled block to go", || {
        let folders = fs::read_dir(fleet.policy.volume()).unwrap();
        let mut files = folders.flat_map(|folder| fs::read_dir(folder.unwrap().path()).unwrap());
        files.all(|file| file.unwrap().path().extension().is_none_or(|end| end != "block")).then_some(())
    });
}

/// The steady replica's resident memory through the run.
pub struct Memory {
    weight_bytes: u64,
    interval: Duration,
    samples_kib: Vec<u64>,
    /// The most in the first quarter, in which buffers and histories reach their size.
    settled_kib: u64,
    /// The latest readings. Some 20 MiB come and go between them, and only what stays is a leak.
    latest_kib: [u64; 4],
}

impl Memory {
    pub fn new(model: &Path, duration: Duration) -> Self {
        let weight_bytes = model.join("model.safetensors").metadata().unwrap().len();
        Self {
            weight_bytes,
            interval: duration / SAMPLES,
            samples_kib: Vec::new(),
            settled_kib: 0,
            latest_kib: [u64::MAX; 4],
        }
    }

    pub fn sample(&mut self, daemon: &Daemon, elapsed: Duration) {
        let due = (1..=SAMPLES).take_while(|number| self.interval * *number <= elapsed).count();
        let resident = daemon.resident_kib();
        self.samples_kib.resize(due, resident);
        self.latest_kib.rotate_right(1);
        self.latest_kib[0] = resident;
        if due < SAMPLES as usize / 4 {
            self.settled_kib = self.settled_kib.max(resident);
        }
    }

    pub fn check(&self, Fleet { steady, policy, .. }: &Fleet) {
        let (settled, last, files) = (self.settled_kib, steady.resident_kib(), steady.open_files());
        println!("Resident KiB after each twelfth: {:?}", self.samples_kib);
        println!("At most {settled} in the first quarter, and {last} at the end, with {files} open files");
        assert!(last << 10 < self.weight_bytes + POOL_BLOCKS * policy.block_bytes + WORKING_BYTES);
        let kept = self.latest_kib.into_iter().fold(last, u64::min);
        assert!(kept < settled + ALLOWED_GROWTH_KIB, "memory grew from {settled} KiB to {kept}");
        assert!(files < OPEN_FILES);
    }
}
