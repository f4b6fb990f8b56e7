//! One tenant's past prefixes, held or not. Two generations bound its size: the older goes when the newer is full.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::waits::BatchId;
use crate::{Alias, Departure};

/// A block that is waiting for its next use.
#[derive(Clone, Copy)]
pub(super) struct Watch {
    pub batch: BatchId,
    /// In the tenant's order of recency.
    pub place: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    /// `None` where no block ends at this prefix.
    pub watch: Option<Watch>,
    pub departure: Option<Departure>,
    pub uses: u8,
    /// How many times the conversation had been continued when this was last used.
    pub turn: u8,
    /// How many requests have left the way that the one before them took from here.
    pub forks: u8,
    pub last_used_seconds: u32,
}

impl Entry {
    pub fn new(uses: u8, turn: u8, forks: u8, now: Duration) -> Self {
        let last_used_seconds = u32::try_from(now.as_secs().saturating_add(1)).unwrap_or(u32::MAX);
        Self { watch: None, departure: None, uses, turn, forks, last_used_seconds }
    }

    /// Rounded up to a second.
    pub fn last_used(&self) -> Duration {
        Duration::from_secs(self.last_used_seconds.into())
    }

    /// The turn of a request whose known beginning ends here. One that many requests branch from starts none.
    pub fn next_turn(&self) -> u8 {
        if self.uses > self.turn.saturating_add(1) { 0 } else { self.turn.saturating_add(1) }
    }
}

#[derive(Default)]
struct Generation {
    entries: FxHashMap<u64, Entry>,
    /// Fingerprints that only miss reasons need.
    hints: FxHashSet<u64>,
    /// The keys that each owner has added to both, since a fingerprint does not tell whose it is.
    keys: FxHashMap<Alias, Vec<u64>>,
}

#[derive(Default)]
pub(super) struct History {
    recent: Generation,
    older: Generation,
}

impl History {
    pub fn get(&self, prefix: u64) -> Option<&Entry> {
        self.recent.entries.get(&prefix).or_else(|| self.older.entries.get(&prefix))
    }

    pub fn get_mut(&mut self, prefix: u64) -> Option<&mut Entry> {
        self.recent.entries.get_mut(&prefix).or_else(|| self.older.entries.get_mut(&prefix))
    }

    pub fn is_recent(&self, prefix: u64) -> bool {
        self.recent.entries.contains_key(&prefix)
    }

    /// Returns the entry that it replaces.
    pub fn insert(&mut self, owner: Alias, prefix: u64, entry: Entry) -> Option<Entry> {
        let replaced = self.recent.entries.insert(prefix, entry);
        if replaced.is_none() {
            self.recent.keys.entry(owner).or_default().push(prefix);
        }
        replaced.or_else(|| self.older.entries.remove(&prefix))
    }

    /// Inserts an entry, and keeps the watch of the one that it replaces.
    pub fn touch(&mut self, owner: Alias, prefix: u64, entry: Entry) {
        let watch = self.get(prefix).and_then(|entry| entry.watch);
        self.insert(owner, prefix, Entry { watch, ..entry });
    }

    pub fn has_hint(&self, hint: u64) -> bool {
        self.recent.hints.contains(&hint) || self.older.hints.contains(&hint)
    }

    pub fn add_hint(&mut self, owner: Alias, hint: u64) {
        let is_new = self.recent.hints.insert(hint);
        if is_new {
            self.recent.keys.entry(owner).or_default().push(hint);
        }
    }

    /// Removes the owner's hints too.
    pub fn remove_owner(&mut self, owner: &Alias) -> Vec<Entry> {
        let mut removed = Vec::new();
        for generation in [&mut self.recent, &mut self.older] {
            for key in generation.keys.remove(owner).unwrap_or_default() {
                generation.hints.remove(&key);
                removed.extend(generation.entries.remove(&key));
            }
        }
        removed
    }

    /// Starts a generation if the recent one has `size` entries, and returns the entries that this drops.
    pub fn age(&mut self, size: usize) -> impl Iterator<Item = Entry> + use<> {
        let mut dropped = Generation::default();
        if self.recent.entries.len() >= size {
            dropped = std::mem::take(&mut self.older);
            self.older = std::mem::take(&mut self.recent);
        }
        dropped.entries.into_values()
    }

    pub fn into_entries(self) -> impl Iterator<Item = Entry> {
        self.recent.entries.into_values().chain(self.older.entries.into_values())
    }
}
