//! Loops of a caller's own, on the kernels' threads.

use crate::cpu::Cpu;
use crate::memory::Parts;
use crate::rows::Rows;

/// So many values are worth a task of their own.
const TASK_VALUES: usize = 4096;

impl Cpu {
    /// Gives `work` each chunk of `len` items, with the index of its first. The last may be shorter.
    pub fn each_chunk<T: Send>(&mut self, items: &mut [T], len: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        let (count, items) = (items.len(), Parts::new(items));
        self.threads.run(count.div_ceil(len), &|task, _| {
            let first = task * len;
            // SAFETY: only this task has this chunk.
            work(first, unsafe { items.part(first..count.min(first + len)) });
        });
    }

    /// Gives `work` each of the first `count` rows, with its index.
    pub fn each_row_mut(&mut self, rows: &mut Rows, count: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        let (width, stride) = (rows.width, rows.stride);
        if width == 0 {
            return;
        }
        self.each_chunk(&mut rows.values[..count * stride], TASK_VALUES.next_multiple_of(stride), |first, values| {
            for (index, row) in (first / stride..).zip(values.chunks_mut(stride)) {
                work(index, &mut row[..width]);
            }
        });
    }
}
