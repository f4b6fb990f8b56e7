//! A matrix whose rows are not all stored in one way, such as fused modules of which only some are quantized.
//!
//! It is the sum of several parts. Each holds the groups of outputs in which it has rows, and zeros in their others.

use std::ops::Range;

use crate::matrix::{Matrix, Storage};
use crate::memory::Arena;
use crate::packing::GROUP;

/// Some groups of a matrix's outputs.
pub struct Selection(Vec<usize>);

impl Selection {
    /// The groups that these outputs are in.
    pub fn of(outputs: impl Iterator<Item = usize>) -> Self {
        let mut groups: Vec<_> = outputs.map(|output| output / GROUP).collect();
        groups.sort_unstable();
        groups.dedup();
        groups.shrink_to_fit();
        Self(groups)
    }

    /// The rows of a part that holds these groups.
    pub fn rows(&self) -> usize {
        self.0.len() * GROUP
    }

    /// The part's row for one of the outputs.
    pub fn row(&self, output: usize) -> usize {
        self.0.binary_search(&(output / GROUP)).expect("the output was selected") * GROUP + output % GROUP
    }

    /// The runs of consecutive selected outputs within `outputs`: each one's first output, and its rows in the part.
    pub(crate) fn runs(&self, outputs: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let index = |output: usize| self.0.partition_point(|group| group * GROUP < output);
        let runs = self.0[index(outputs.start)..index(outputs.end)].chunk_by(|a, b| a + 1 == *b);
        runs.map(|run| {
            let first = self.row(run[0] * GROUP);
            (run[0] * GROUP, first..first + run.len() * GROUP)
        })
    }
}

impl Matrix {
    /// The sum of parts that take the same inputs and have no biases. Together they must select all groups.
    pub fn joined(mut parts: Vec<(Selection, Matrix)>, arena: &Arena) -> Self {
        if parts.len() == 1 {
            return parts.remove(0).1;
        }
        let last = parts.iter().flat_map(|(selection, _)| &selection.0).max().expect("a matrix has outputs");
        let (outputs, Self { packing, groups, .. }) = ((last + 1) * GROUP, &parts[0].1);
        let (packing, groups) = (*packing, *groups);
        Self { packing, outputs, groups, words: arena.take(0), storage: Storage::Joined(parts), bias: Vec::new() }
    }
}
