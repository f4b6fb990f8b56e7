//! What every back end needs to know about a step's runs.

use std::ops::Range;

use kvlodge_backend::{BackendError, BlockId, Run, RunStates, Shape, States};

use crate::layout::Layout;

/// On the CPU, larger steps run in several passes, which bounds the working memory and changes no bits.
pub(crate) const PASS_ROWS: usize = 512;

/// One token of a step.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub run: usize,
    pub position: usize,
}

/// Where a row's first hidden state comes from.
pub(crate) enum Origin<'a> {
    Token(usize),
    Embedded(&'a [f32]),
}

impl Row {
    pub fn origin(self, runs: &[Run], hidden: usize) -> Origin<'_> {
        let run = &runs[self.run];
        let embedded = run.embedded.iter().find_map(|embedded| {
            embedded.rows.chunks_exact(hidden).nth(self.position.checked_sub(embedded.start)?).map(Origin::Embedded)
        });
        embedded.unwrap_or(Origin::Token(self.token(runs)))
    }

    pub fn token(self, runs: &[Run]) -> usize {
        let run = &runs[self.run];
        run.tokens[self.position - run.start] as usize
    }

    pub fn wants_logits(self, runs: &[Run]) -> bool {
        let run = &runs[self.run];
        self.position + run.logit_rows >= run.start + run.tokens.len()
    }

    /// The weights of the adapter that is active at this row.
    pub fn adapter<T: 'static>(self, runs: &[Run]) -> Option<&T> {
        let run = &runs[self.run];
        run.adapter.as_ref().filter(|_| self.position >= run.adapter_from)?.weights.downcast_ref()
    }
}

/// Gives the runs' rows in order, at most `most` at a time, in `rows`.
pub(crate) fn passes<E>(
    runs: &[Run],
    most: usize,
    rows: &mut Vec<Row>,
    mut pass: impl FnMut(&mut Vec<Row>) -> Result<(), E>,
) -> Result<(), E> {
    let rows_of = |(index, run): (usize, &Run)| {
        (run.start..run.start + run.tokens.len()).map(move |position| Row { run: index, position })
    };
    let mut all = runs.iter().enumerate().flat_map(rows_of).peekable();
    while all.peek().is_some() {
        rows.clear();
        rows.extend(all.by_ref().take(most));
        pass(rows)?;
    }
    Ok(())
}

/// The stretches of rows that share an adapter.
pub(crate) fn adapted<'a, T: 'static>(
    rows: &'a [Row],
    runs: &'a [Run],
) -> impl Iterator<Item = (Range<usize>, &'a T)> + Clone {
    let address = move |row: &Row| row.adapter::<T>(runs).map(std::ptr::from_ref);
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next + rows[next..].iter().position(|row| address(row).is_some())?;
        next = start + rows[start..].iter().take_while(|row| address(row) == address(&rows[start])).count();
        Some((start..next, rows[start].adapter(runs)?))
    })
}

/// Refuses a step that breaks the contract of [`kvlodge_backend::Backend`].
pub(crate) fn check_runs<T: 'static>(
    runs: &[Run],
    shape: Shape,
    states: States,
    hidden: usize,
    is_own: impl Fn(&T) -> bool,
) -> Result<(), BackendError> {
    for (index, run) in runs.iter().enumerate() {
        let problem = if run.tokens.iter().any(|&token| token as usize >= shape.vocabulary) {
            "has a token outside the vocabulary"
        } else if run.blocks.iter().any(|&block| block as usize >= shape.blocks) {
            "has a block outside the pool"
        } else if run.start.saturating_add(run.tokens.len()) > run.blocks.len() * shape.block_size {
            "has too few blocks"
        } else if run.logit_rows > run.tokens.len() {
            "asks for more rows of logits than it has tokens"
        } else if run.embedded.iter().any(|embedded| !embedded.rows.len().is_multiple_of(hidden)) {
            "has embedded rows that are not of the hidden size"
        } else if run.adapter.as_ref().is_some_and(|adapter| !adapter.weights.downcast_ref().is_some_and(&is_own)) {
            "has an adapter that another back end loaded"
        } else if let Some(problem) = problem_with_states(run, shape, states) {
            problem
        } else {
            continue;
        };
        return Err(BackendError(format!("run {index} {problem}")));
    }
    Ok(())
}

fn problem_with_states(run: &Run, shape: Shape, states: States) -> Option<&'static str> {
    let RunStates { state, snapshots, first_windowed, windowed } = &run.states;
    let end = run.start + run.tokens.len();
    let saved = snapshots.iter().flat_map(|snapshot| &snapshot.blocks);
    if state.iter().chain(windowed).chain(saved).any(|&block| block as usize >= shape.blocks) {
        return Some("has a block outside the pool");
    }
    let mut wholes = snapshots.iter().map(|snapshot| &snapshot.blocks).chain([state]);
    if wholes.any(|blocks| blocks.len() != states.state_blocks) {
        return Some("has a state or a snapshot of the wrong size");
    }
    let positions = || snapshots.iter().map(|snapshot| snapshot.position);
    if !positions().is_sorted() || positions().any(|position| position <= run.start || position > end) {
        return Some("has a snapshot outside it or out of order");
    }
    let window = states.window?;
    let oldest = (run.start + 1).saturating_sub(window.tokens);
    let covered = *first_windowed..first_windowed.saturating_add(windowed.len() / window.blocks);
    let is_covered = covered.start <= oldest / shape.block_size && end.div_ceil(shape.block_size) <= covered.end;
    (!is_covered).then_some("has too few blocks for its window")
}

/// The first slots of a copy's two blocks.
pub(crate) fn copy_starts(from: BlockId, to: BlockId, count: usize, shape: Shape) -> Result<[usize; 2], BackendError> {
    if count > shape.block_size {
        return Err(BackendError(format!("a block has fewer than {count} slots")));
    }
    Ok([slots(from, shape)?.start, slots(to, shape)?.start])
}

/// The slots of a block of the pool.
pub(crate) fn slots(block: BlockId, shape: Shape) -> Result<Range<usize>, BackendError> {
    let first = block as usize * shape.block_size;
    let inside = ((block as usize) < shape.blocks).then_some(first..first + shape.block_size);
    inside.ok_or_else(|| BackendError(format!("block {block} is outside the pool")))
}

pub(crate) fn check_import(bytes: &[u8], layout: &Layout) -> Result<(), BackendError> {
    match layout.block_bytes() {
        size if size == bytes.len() => Ok(()),
        size => Err(BackendError(format!("a block has {size} bytes, not {}", bytes.len()))),
    }
}
