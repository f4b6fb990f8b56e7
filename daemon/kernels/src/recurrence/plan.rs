//! Which rows of a pass continue which states, and where those are saved.

use std::ops::Range;

use crate::kv::{KvPool, StateMemory};

/// No block is in it twice, so tasks on different sequences never meet. It allocates nothing for a pass.
pub struct StatePlan {
    sequences: Vec<Sequence>,
    saves: Vec<Save>,
    blocks: Vec<u32>,
    /// For each block of the pool, whether `blocks` has it.
    is_listed: Vec<bool>,
}

struct Sequence {
    rows: Range<usize>,
    is_new: bool,
    /// The last is the state itself.
    saves: Range<usize>,
}

struct Save {
    /// The state is saved after the rows before this one.
    end: usize,
    blocks: Range<usize>,
}

impl StatePlan {
    /// For a pool of so many blocks.
    pub fn new(rows: usize, blocks: usize) -> Self {
        Self {
            sequences: Vec::with_capacity(rows),
            saves: Vec::with_capacity(2 * rows),
            blocks: Vec::with_capacity(blocks),
            is_listed: vec![false; blocks],
        }
    }

    pub fn clear(&mut self) {
        for block in self.blocks.drain(..) {
            self.is_listed[block as usize] = false;
        }
        self.sequences.clear();
        self.saves.clear();
    }

    /// Adds a sequence with the next rows. Each save is the end of the rows that it follows, and its blocks. The last one
    /// is the sequence's own state, which is also read unless the sequence `is_new`.
    ///
    /// # Panics
    ///
    /// If the saves are out of order, or have a block that is outside the pool or in the plan already.
    pub fn add<'a>(&mut self, is_new: bool, saves: impl Iterator<Item = (usize, &'a [u32])>) {
        let (first_row, first_save) = (self.rows(), self.saves.len());
        let mut last_end = first_row + 1;
        for (end, blocks) in saves {
            assert!(end >= last_end, "saves follow their rows in order");
            last_end = end;
            let first_block = self.blocks.len();
            for &block in blocks {
                assert!(!self.is_listed[block as usize], "no two states share a block");
                self.is_listed[block as usize] = true;
                self.blocks.push(block);
            }
            self.saves.push(Save { end, blocks: first_block..self.blocks.len() });
        }
        assert!(self.saves.len() > first_save, "a sequence has a state");
        self.sequences.push(Sequence { rows: first_row..last_end, is_new, saves: first_save..self.saves.len() });
    }

    pub(super) fn rows(&self) -> usize {
        self.sequences.last().map_or(0, |sequence| sequence.rows.end)
    }

    pub(super) fn states<'a>(&'a self, pool: &'a mut KvPool, start: usize) -> States<'a> {
        States { plan: self, memory: pool.states(), start }
    }
}

/// One layer's floats in the states of a plan's sequences.
pub(super) struct States<'a> {
    plan: &'a StatePlan,
    memory: StateMemory<'a>,
    start: usize,
}

impl States<'_> {
    pub fn sequences(&self) -> usize {
        self.plan.sequences.len()
    }

    pub fn rows(&self, sequence: usize) -> Range<usize> {
        self.plan.sequences[sequence].rows.clone()
    }

    /// Each save's rows since the one before, and its blocks.
    pub fn saves(&self, sequence: usize) -> impl Iterator<Item = (Range<usize>, &[u32])> {
        let Sequence { rows, saves, .. } = &self.plan.sequences[sequence];
        let saves = &self.plan.saves[saves.clone()];
        let starts = std::iter::once(rows.start).chain(saves.iter().map(|save| save.end));
        starts.zip(saves).map(|(start, save)| (start..save.end, &self.plan.blocks[save.blocks.clone()]))
    }

    /// Gives the layer's floats from `first` on, as they are before the sequence's rows.
    ///
    /// # Safety
    ///
    /// Nothing else may use these floats of this sequence.
    pub unsafe fn read(&self, sequence: usize, first: usize, out: &mut [f32]) {
        let Sequence { is_new, saves, .. } = &self.plan.sequences[sequence];
        if *is_new {
            return out.fill(0.0);
        }
        let blocks = &self.plan.blocks[self.plan.saves[saves.end - 1].blocks.clone()];
        // SAFETY: the caller has these floats alone, and no other sequence has these blocks.
        unsafe { self.memory.read(blocks, self.start + first, out) }
    }

    /// # Safety
    ///
    /// `blocks` are from [`Self::saves`], and nothing else may use these floats of that sequence.
    pub unsafe fn write(&self, blocks: &[u32], first: usize, values: &[f32]) {
        // SAFETY: as for `read`.
        unsafe { self.memory.write(blocks, self.start + first, values) }
    }
}
