//! A recurrent state in blocks of the pool: one array of floats, laid end to end over its blocks.

use std::ops::Range;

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
            let mut values = vec![0.0; part.len()];
            // SAFETY: there is one thread.
            unsafe { memory.read(&blocks, part.start, &mut values) };
            for (value, float) in values.iter_mut().zip(part.clone()) {
                *value *= (float + 2) as f32;
            }
            // SAFETY: as above.
            unsafe { memory.write(&blocks, part.start, &values) };
            assert_eq!(floats, expected);
        }
    }
}
