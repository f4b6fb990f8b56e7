//! Each unlisted tenant's own counters, for as long as it is among those that called last.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::meters::Tally;

/// Twice as many as can be active.
const MAX_TENANTS: usize = 4000;

#[derive(Default)]
pub struct UnlistedTallies(Mutex<HashMap<String, Entry>>);

struct Entry {
    tally: Arc<Mutex<Tally>>,
    last_call: Instant,
}

impl UnlistedTallies {
    pub fn of(&self, name: &str) -> Arc<Mutex<Tally>> {
        let mut entries = self.0.lock();
        let tally = entries.get(name).map(|entry| entry.tally.clone()).unwrap_or_default();
        entries.insert(name.to_owned(), Entry { tally: tally.clone(), last_call: Instant::now() });
        if entries.len() > MAX_TENANTS {
            let idlest = entries.iter().min_by_key(|(_, entry)| entry.last_call).map(|(name, _)| name.clone());
            entries.remove(&idlest.unwrap_or_default());
        }
        tally
    }
}
