//! One account's responses, in the order of their last use.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kvlodge_cache::Forgetting;

use crate::conversations::Conversations;
use crate::messages::{Account, Batch, Excerpt, Link, Part, Response};

/// What a response takes beside its object's text, in memory or in a [`Batch`], and what a shelf takes when empty.
const RESPONSE_BYTES: usize = 1024;
const SHELF_BYTES: usize = 4096;
const TOMBSTONE_BYTES: usize = 256;
/// Longer than a handover takes to arrive.
const TOMBSTONE_LIFE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Shelf {
    responses: BTreeMap<String, Entry>,
    by_last_use: BTreeSet<(Instant, String)>,
    response_bytes: usize,
    conversations: Conversations,
    /// Ids that were deleted, and when. A stopping peer may have sent such a response before it was told.
    tombstones: BTreeMap<String, Instant>,
}

struct Entry {
    response: Response,
    last_use: Instant,
}

impl Response {
    fn bytes(&self) -> usize {
        self.object.get().len() + RESPONSE_BYTES
    }
}

impl Batch {
    /// What it would take on an empty shelf.
    pub(crate) fn bytes(&self) -> usize {
        let links: usize = self.links.iter().map(Link::bytes).sum();
        let responses: usize = self.responses.iter().map(|(response, _)| response.bytes()).sum();
        SHELF_BYTES + links + responses
    }
}

impl Shelf {
    pub fn responses(&self) -> usize {
        self.responses.len()
    }

    /// Zero once it holds nothing.
    pub fn bytes(&self) -> usize {
        let content = self.response_bytes + self.conversations.bytes() + self.tombstones.len() * TOMBSTONE_BYTES;
        if content == 0 { 0 } else { SHELF_BYTES + content }
    }

    pub fn insert(&mut self, batch: Batch, now: Instant) {
        let keys: Vec<_> = batch.links.iter().map(|link| link.key).collect();
        for link in batch.links {
            self.conversations.add(link);
        }
        for (response, idle) in batch.responses {
            let Some(last_use) = now.checked_sub(idle) else { continue };
            if self.responses.contains_key(&response.id) {
                self.touch(&response.id, last_use);
            } else if self.conversations.contains(response.last) && !self.tombstones.contains_key(&response.id) {
                self.conversations.hold(response.last);
                self.response_bytes += response.bytes();
                self.by_last_use.insert((last_use, response.id.clone()));
                self.responses.insert(response.id.clone(), Entry { response, last_use });
            }
        }
        for key in keys {
            self.conversations.drop_unused(key);
        }
    }

    pub fn find(&mut self, id: &str, part: Part, now: Instant) -> Option<Excerpt> {
        let found = self.part_of(id, part)?;
        if matches!(part, Part::Conversation { .. } | Part::Output { .. }) {
            self.touch(id, now);
        }
        Some(found)
    }

    fn part_of(&self, id: &str, part: Part) -> Option<Excerpt> {
        let response = &self.responses.get(id)?.response;
        let backwards = self.conversations.items_backwards(response.last);
        let mut found: Vec<_> = match part {
            Part::Object => vec![response.object.clone()],
            Part::Input => backwards.skip(response.outputs).collect(),
            Part::Conversation { owner } if owner == response.provenance.owner => backwards.collect(),
            Part::Output { owner } if owner == response.provenance.owner => backwards.take(response.outputs).collect(),
            Part::Conversation { .. } | Part::Output { .. } => return None,
        };
        found.reverse();
        Some(Excerpt { items: found, arrived: response.provenance.arrived })
    }

    /// Says whether it was here.
    pub fn delete(&mut self, id: &str, now: Instant) -> bool {
        self.tombstones.insert(id.to_owned(), now);
        self.remove(id)
    }

    pub fn forget(&mut self, forgetting: &Forgetting) {
        // They all have one tenant, so another's shelf is left at its first.
        let responses = self.responses.values().map(|entry| &entry.response);
        let theirs = responses.take_while(|response| response.provenance.tenant == forgetting.tenant);
        let covered = theirs.filter(|response| forgetting.covers(&response.provenance));
        for id in Vec::from_iter(covered.map(|response| response.id.clone())) {
            self.remove(&id);
        }
    }

    /// Frees some memory, if it holds any.
    pub fn evict(&mut self) {
        match self.by_last_use.first().cloned() {
            Some((_, id)) => _ = self.remove(&id),
            None => self.tombstones.clear(),
        }
    }

    pub fn expire(&mut self, ttl: Duration, now: Instant) {
        while self.by_last_use.first().is_some_and(|(last_use, _)| now.saturating_duration_since(*last_use) >= ttl) {
            self.evict();
        }
    }

    pub fn expire_tombstones(&mut self, now: Instant) {
        self.tombstones.retain(|_, deleted| now.saturating_duration_since(*deleted) < TOMBSTONE_LIFE);
    }

    pub fn export(&self, account: &Account, now: Instant) -> Batch {
        let aged = |entry: &Entry| (entry.response.clone(), now.saturating_duration_since(entry.last_use));
        let responses = self.responses.values().map(aged).collect();
        Batch { account: account.clone(), links: self.conversations.links(), responses }
    }

    fn touch(&mut self, id: &str, time: Instant) {
        let Some(entry) = self.responses.get_mut(id) else { return };
        self.by_last_use.remove(&(entry.last_use, id.to_owned()));
        entry.last_use = entry.last_use.max(time);
        self.by_last_use.insert((entry.last_use, id.to_owned()));
    }

    fn remove(&mut self, id: &str) -> bool {
        let Some(Entry { response, last_use }) = self.responses.remove(id) else { return false };
        self.response_bytes -= response.bytes();
        self.conversations.release(response.last);
        self.by_last_use.remove(&(last_use, response.id));
        true
    }
}
