//! One tenant's waiting sequences, indexed so that a step reads only the first few in each order.

use std::collections::{BTreeMap, BTreeSet};

use kvlodge_cache::Chain;

use super::Source;
use super::job::{JobId, Key, Sequence, Ticket};

const FIRST_KEY: Key = (0, 0);
const LAST_KEY: Key = (JobId::MAX, usize::MAX);

#[derive(Default)]
pub(super) struct Queue {
    sequences: BTreeMap<Key, Sequence>,
    /// By the run that they await, and how far it must get. They are in no other index.
    awaiting: BTreeSet<(Source, usize, Key)>,
    by_age: BTreeSet<Key>,
    by_ticket: BTreeMap<Ticket, Key>,
    by_remaining: BTreeSet<(usize, Key)>,
    by_last_match: BTreeSet<(usize, Key)>,
    /// Requests that have never been admitted.
    pub unadmitted: usize,
    /// Whether the last attempt to admit one ran into the tenant's own limit.
    pub at_limit: bool,
    #[cfg(test)]
    pub reads: std::cell::Cell<usize>,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    pub fn get(&self, key: Key) -> &Sequence {
        #[cfg(test)]
        self.reads.update(|reads| reads + 1);
        &self.sequences[&key]
    }

    /// Those that await a run too.
    pub fn iter(&self) -> impl Iterator<Item = &Sequence> {
        let sequences = self.sequences.values();
        #[cfg(test)]
        let sequences = sequences.inspect(|_| self.reads.update(|reads| reads + 1));
        sequences
    }

    pub fn insert(&mut self, sequence: Sequence) {
        let key = sequence.key();
        if let Some((source, until)) = sequence.awaits {
            self.awaiting.insert((source, until, key));
        } else {
            self.by_age.insert(key);
            self.by_ticket.extend(sequence.ticket.map(|ticket| (ticket, key)));
            self.by_remaining.insert((sequence.remaining.tokens, key));
            self.by_last_match.insert((sequence.remaining.step, key));
        }
        self.sequences.insert(key, sequence);
    }

    pub fn remove(&mut self, key: Key) -> Sequence {
        let sequence = self.sequences.remove(&key).expect("the sequence waits here");
        if let Some((source, until)) = sequence.awaits {
            self.awaiting.remove(&(source, until, key));
        }
        if let Some(ticket) = sequence.ticket {
            self.by_ticket.remove(&ticket);
        }
        self.by_age.remove(&key);
        self.by_remaining.remove(&(sequence.remaining.tokens, key));
        self.by_last_match.remove(&(sequence.remaining.step, key));
        sequence
    }

    pub fn remove_job(&mut self, job: JobId) -> Vec<Sequence> {
        let keys: Vec<Key> = self.sequences.range((job, 0)..(job + 1, 0)).map(|(key, _)| *key).collect();
        keys.into_iter().map(|key| self.remove(key)).collect()
    }

    /// The only way to change what a sequence is indexed by.
    pub fn update<T>(&mut self, key: Key, change: impl FnOnce(&mut Sequence) -> T) -> T {
        let mut sequence = self.remove(key);
        let result = change(&mut sequence);
        self.insert(sequence);
        result
    }

    /// No sequence is indexed by its chain.
    pub fn chains_mut(&mut self) -> impl Iterator<Item = (JobId, &mut Chain)> {
        self.sequences.values_mut().map(|sequence| (sequence.job, &mut sequence.chain))
    }

    pub fn set_need(&mut self, key: Key, unmet_need: Option<usize>) {
        self.sequences.get_mut(&key).expect("the sequence waits here").unmet_need = unmet_need;
    }

    /// For when more of the tenant's blocks may have come into use.
    pub fn forget_needs(&mut self) {
        self.sequences.values_mut().for_each(|sequence| sequence.unmet_need = None);
    }

    /// Those whose run has got far enough. `computed` is `None` for a run that has stopped.
    pub fn ended_waits(&self, computed: impl Fn(Source) -> Option<usize>) -> Vec<Key> {
        let mut ended = Vec::new();
        let mut next = self.awaiting.first();
        while let Some(&(source, ..)) = next {
            let reached = computed(source).unwrap_or(usize::MAX);
            let served = self.awaiting.range((source, 0, FIRST_KEY)..(source, reached, LAST_KEY));
            ended.extend(served.map(|(.., key)| *key));
            next = self.awaiting.range((source, usize::MAX, LAST_KEY)..).next();
        }
        ended
    }

    pub fn with_ticket(&self, ticket: Ticket) -> Option<&Sequence> {
        self.by_ticket.get(&ticket).map(|key| self.get(*key))
    }

    pub fn by_age(&self) -> impl Iterator<Item = &Sequence> {
        self.by_age.iter().map(|key| self.get(*key))
    }

    pub fn choices_of(&self, job: JobId) -> impl Iterator<Item = &Sequence> {
        self.by_age.range((job, 0)..(job + 1, 0)).map(|key| self.get(*key))
    }

    /// Only those that have one.
    pub fn by_ticket(&self) -> impl Iterator<Item = &Sequence> {
        self.by_ticket.values().map(|key| self.get(*key))
    }

    pub fn shortest(&self) -> Option<&Sequence> {
        self.by_remaining.first().map(|(_, key)| self.get(*key))
    }

    /// Each with the step in which the cache was last asked about it, the earliest first.
    pub fn by_last_match(&self) -> impl Iterator<Item = (usize, Key)> {
        self.by_last_match.iter().copied()
    }
}
