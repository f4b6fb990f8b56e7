//! Which rows of a step go through which keys and values together.

use std::ops::Range;

use super::{CHUNK, Tables};

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub row: usize,
    pub sequence: usize,
    pub position: usize,
    /// How many leading positions are in the same blocks as those of the entry before.
    pub shared: usize,
}

pub(super) struct Plan {
    pub block_size: usize,
    team_rows: usize,
    /// Sorted by their blocks, so that those with a common prefix of any depth are neighbours.
    pub entries: Vec<Entry>,
    /// Stretches of entries, each for one task a head.
    pub teams: Vec<Range<usize>>,
    /// By row.
    pub slots: Vec<usize>,
    sorted_slots: Vec<usize>,
}

impl Plan {
    pub fn new(most_rows: usize, team_rows: usize, block_size: usize) -> Self {
        Self {
            block_size,
            team_rows,
            entries: Vec::with_capacity(most_rows),
            teams: Vec::with_capacity(most_rows),
            slots: Vec::with_capacity(most_rows),
            sorted_slots: Vec::with_capacity(most_rows),
        }
    }

    pub fn place(&mut self, tables: Tables) {
        self.slots.resize(self.entries.len(), 0);
        for entry in &self.entries {
            self.slots[entry.row] = tables(entry.sequence).slot(entry.position, self.block_size);
        }
        self.sorted_slots.clone_from(&self.slots);
        self.sorted_slots.sort_unstable();
        assert!(self.sorted_slots.is_sorted_by(|a, b| a < b), "two rows of a step have the same slot");
    }

    pub fn make(&mut self, rows: &mut dyn Iterator<Item = (usize, usize)>, tables: Tables) {
        self.entries.clear();
        for (row, (sequence, position)) in rows.enumerate() {
            self.entries.push(Entry { row, sequence, position, shared: 0 });
        }
        self.place(tables);

        let tables = |sequence: usize| tables(sequence).blocks;
        self.entries.sort_unstable_by(|a, b| match a.sequence == b.sequence {
            true => a.position.cmp(&b.position),
            false => (tables(a.sequence), a.sequence).cmp(&(tables(b.sequence), b.sequence)),
        });
        for index in 1..self.entries.len() {
            let [before, this] = [index - 1, index].map(|index| self.entries[index].sequence);
            let common = || tables(before).iter().zip(tables(this)).take_while(|(a, b)| a == b).count();
            self.entries[index].shared = if before == this { usize::MAX } else { common() * self.block_size };
        }

        self.teams.clear();
        let mut start = 0;
        for related in self.entries.chunk_by(|_, next| next.shared >= CHUNK) {
            let end = start + related.len();
            self.teams.extend((start..end).step_by(self.team_rows).map(|first| first..end.min(first + self.team_rows)));
            start = end;
        }
        // Later rows see more, and long tasks are best begun first.
        self.teams.reverse();
    }
}
