//! A recurrent state in blocks of the pool: one array of floats, laid end to end over its blocks.

use std::ops::{Deref, DerefMut, Range};

use crate::memory::Parts;

/// The pool's blocks as floats, for tasks that each use their own.
pub struct StateMemory<'a> {
    pub(super) floats: Parts<'a, f32>,
    pub(super) block_floats: usize,
}

impl StateMemory<'_> {
    /// Where some floats of a state are in the pool, in order.
    #[inline(always)]
    fn pieces(&self, blocks: &[u32], floats: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let size = self.block_floats;
        (floats.start / size..floats.end.div_ceil(size)).map(move |index| {
            let (before, block) = (index * size, blocks[index] as usize * size);
            block + floats.start.saturating_sub(before)..block + size.min(floats.end - before)
        })
    }

    /// # Safety
    ///
    /// Nothing else may use these floats of these blocks.
    #[inline(always)]
    pub unsafe fn read(&self, blocks: &[u32], first: usize, out: &mut [f32]) {
        let mut done = 0;
        for piece in self.pieces(blocks, first..first + out.len()) {
            // SAFETY: the caller has them alone.
            let stored = unsafe { self.floats.part(piece) };
            out[done..][..stored.len()].copy_from_slice(stored);
            done += stored.len();
        }
    }

    /// # Safety
    ///
    /// Nothing else may use these floats of these blocks.
    #[inline(always)]
    pub unsafe fn write(&self, blocks: &[u32], first: usize, values: &[f32]) {
        let mut done = 0;
        for piece in self.pieces(blocks, first..first + values.len()) {
            // SAFETY: the caller has them alone.
            let stored = unsafe { self.floats.part(piece) };
            stored.copy_from_slice(&values[done..][..stored.len()]);
            done += stored.len();
        }
    }

    /// Gives some floats of a state as one slice: in place if they lie in one block, or else as a copy in `spare`, which
    /// goes back when it is dropped.
    ///
    /// # Safety
    ///
    /// Until then, nothing else may use these floats of these blocks.
    #[inline(always)]
    pub unsafe fn open<'p>(&'p self, blocks: &'p [u32], floats: Range<usize>, spare: &'p mut [f32]) -> StatePart<'p> {
        if let Some(whole) = self.pieces(blocks, floats.clone()).next().filter(|piece| piece.len() == floats.len()) {
            // SAFETY: the caller has them alone.
            return StatePart { values: unsafe { self.floats.part(whole) }, origin: None };
        }
        let values = &mut spare[..floats.len()];
        // SAFETY: as above.
        unsafe { self.read(blocks, floats.start, values) };
        StatePart { values, origin: Some(Origin { memory: self, blocks, first: floats.start }) }
    }
}

/// What [`StateMemory::open`] gives.
pub struct StatePart<'a> {
    values: &'a mut [f32],
    /// Of a copy.
    origin: Option<Origin<'a>>,
}

struct Origin<'a> {
    memory: &'a StateMemory<'a>,
    blocks: &'a [u32],
    first: usize,
}

impl Deref for StatePart<'_> {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        self.values
    }
}

impl DerefMut for StatePart<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        self.values
    }
}

impl Drop for StatePart<'_> {
    fn drop(&mut self) {
        if let Some(Origin { memory, blocks, first }) = self.origin {
            // SAFETY: the caller of `open` has these floats alone until now.
            unsafe { memory.write(blocks, first, self.values) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_is_changed_in_its_own_blocks_however_many_it_crosses() {
        let blocks = [3, 0, 2];
        let place = |float: usize| blocks[float / 4] as usize * 4 + float % 4;
        for part in (0..=12).flat_map(|start| (start..=12).map(move |end| start..end)) {
            let mut floats: Vec<f32> = (1..=16u8).map(f32::from).collect();
            let mut expected = floats.clone();
            for float in part.clone() {
                expected[place(float)] *= (float + 2) as f32;
            }

            let memory = StateMemory { floats: Parts::new(&mut floats), block_floats: 4 };
            let mut spare = [0.0; 12];
            // SAFETY: there is one thread, and one part.
            let mut opened = unsafe { memory.open(&blocks, part.clone(), &mut spare) };
            for (value, float) in opened.iter_mut().zip(part) {
                *value *= (float + 2) as f32;
            }
            drop(opened);
            assert_eq!(floats, expected);
        }
    }
}
