//! Takes a team of queries through one head's keys and values.

use std::ops::Range;

use super::pages::{PAGES, Pages, Scales};
use super::plan::{Entry, Plan};
use super::state::States;
use super::{CHUNK, Context, SPAN, STRIPES};
use crate::kv::{Heads, KvDtype, PageLayout};
use crate::packing::{Format, GROUP, PAIRS, padded, to_pairs};
use crate::set::compiled_for;
use crate::tile::with_rows;
use crate::vector::{MOST_TILE_ROWS, Vector};

pub(super) struct Fold<'a> {
    pub context: Context<'a>,
    pub plan: &'a Plan,
    pub heads: Heads,
    /// Of keys and values.
    pub head: usize,
    pub team: &'a [Entry],
}

pub(super) struct Workspace<'a> {
    /// For each group of dimensions, each query's words.
    queries: &'a [u32],
    /// One tile's, for one chunk.
    scores: &'a mut [f32],
    /// A chunk's pages, when blocks do not consist of whole ones.
    gathered: &'a mut [u32],
}

impl Workspace<'_> {
    pub fn len(heads: Heads, queries: usize) -> usize {
        queries * heads.size.next_multiple_of(GROUP) + MOST_TILE_ROWS * CHUNK + Self::gathered_len(heads)
    }

    fn gathered_len(heads: Heads) -> usize {
        // No page is larger than one in bf16.
        PAGES * PageLayout { dtype: KvDtype::Bf16, head_size: heads.size }.words() + GROUP
    }
}

impl Fold<'_> {
    fn per_row(&self) -> usize {
        self.heads.queries / self.heads.kv
    }

    /// The words of one query's group of dimensions. Bytes are multiplied by floats on every set.
    #[inline(always)]
    fn row_words<S: Vector>(&self) -> usize {
        match self.context.pool.dtype() {
            KvDtype::Bf16 => Format::Bf16.row_words::<S>(),
            KvDtype::Int8 => GROUP,
        }
    }

    pub fn queries(&self) -> usize {
        self.team.len() * self.per_row()
    }

    /// The end of the positions that any query sees.
    pub fn end(&self) -> usize {
        self.team.iter().map(|entry| entry.position + 1).max().unwrap_or(0)
    }

    /// Each query's row and columns.
    #[inline(always)]
    pub fn places(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (heads, size) = (self.head * self.per_row()..(self.head + 1) * self.per_row(), self.heads.size);
        self.team
            .iter()
            .flat_map(move |entry| heads.clone().map(move |head| (entry.row, head * size..(head + 1) * size)))
    }

    pub fn workspace<'w, S: Vector>(&self, s: S, memory: &'w mut [f32]) -> Workspace<'w> {
        let (scores, memory) = memory.split_at_mut(MOST_TILE_ROWS * CHUNK);
        let (gathered, queries) = bytemuck::cast_slice_mut(memory).split_at_mut(Workspace::gathered_len(self.heads));
        let count = self.queries();
        compiled_for!(s, {
            for (query, (row, columns)) in self.places().enumerate() {
                for (group, values) in self.context.queries.row(row)[columns].chunks(GROUP).enumerate() {
                    let words = &mut queries[(group * count + query) * self.row_words::<S>()..];
                    match self.context.pool.dtype() {
                        KvDtype::Bf16 => Format::Bf16.encode(s, &padded(values), words),
                        KvDtype::Int8 => words[..GROUP].copy_from_slice(bytemuck::cast_slice(&padded(values))),
                    }
                }
            }
        });
        Workspace { queries, scores, gathered }
    }

    /// The slots of the chunk at `start` that an entry sees.
    #[inline(always)]
    fn seen(&self, entry: &Entry, start: usize) -> Range<usize> {
        let end = entry.position + 1;
        let within = |position: usize| position.saturating_sub(start).min(CHUNK);
        within(end.saturating_sub(self.context.window))..within(end)
    }

    /// Folds one stripe into cleared states.
    #[inline(never)]
    pub fn stripe<S: Vector>(&self, s: S, stripe: usize, workspace: &mut Workspace, states: &mut States) {
        states.clear();
        let (end, per_row) = (self.end(), self.per_row());
        let spans = (stripe * SPAN..end).step_by(STRIPES * SPAN);
        for start in spans.flat_map(|span| (span..end.min(span + SPAN)).step_by(CHUNK)) {
            let blind = |entry: &Entry| self.seen(entry, start).is_empty();
            let mut first = 0;
            for together in self.team.chunk_by(|a, b| b.shared >= start + CHUNK && blind(a) == blind(b)) {
                let queries = first..first + together.len() * per_row;
                first = queries.end;
                if !blind(&together[0]) {
                    self.chunk(s, start, together, queries, workspace, states);
                }
            }
        }
    }

    /// Takes `entries`, which have these `queries`, through the chunk at `start`, which they share.
    fn chunk<S: Vector>(
        &self,
        s: S,
        start: usize,
        entries: &[Entry],
        queries: Range<usize>,
        Workspace { queries: words, scores, gathered }: &mut Workspace,
        states: &mut States,
    ) {
        let tiles = queries.len().div_ceil(S::TILE_ROWS);
        let (words_of_pages, next) = self.pages(entries, start, gathered);
        let mut pages = Pages::new(self.context.pool.layers[self.context.layer].page, words_of_pages, next, tiles);
        if start == 0 {
            pages.fetch(self.seen(&entries[entries.len() - 1], start).end);
        }
        let is_int8 = self.context.pool.dtype() == KvDtype::Int8;
        let scales = is_int8.then(|| compiled_for!(s, pages.scales(s)));
        let (row_words, per_row) = (self.row_words::<S>(), self.per_row());
        let tile_rows = queries.len().div_ceil(tiles);
        let mut seen_by = entries.iter().flat_map(|entry| std::iter::repeat_n(self.seen(entry, start), per_row));
        for top in queries.clone().step_by(tile_rows) {
            let count = tile_rows.min(queries.end - top);
            let (mut seen, mut len) = ([const { 0..0 }; MOST_TILE_ROWS], 0);
            for (seen, slots) in seen[..count].iter_mut().zip(&mut seen_by) {
                len = len.max(slots.end);
                *seen = slots;
            }
            let (rows, group_stride) = (&words[top * row_words..], self.team.len() * per_row * row_words);
            match scales {
                None => with_rows!(s: S, count, |R| pages.score::<S, R>(s, rows, group_stride, len, scores)),
                Some(_) => with_rows!(s: S, count, |R| pages.score_bytes::<S, R>(s, rows, group_stride, len, scores)),
            }
            compiled_for!(s, {
                for (query, (scores, seen)) in (top..).zip(scores.as_chunks_mut().0.iter_mut().zip(&seen[..count])) {
                    match &scales {
                        None => weigh(s, states, query, scores, seen),
                        Some(scales) => weigh_bytes(s, states, query, scores, seen, scales),
                    }
                }
            });
            let (weights, sums) = (bytemuck::cast_slice(scores), &mut states.floats[top * states.stride..]);
            match scales {
                None => with_rows!(s: S, count, |R| pages.mix::<S, R>(s, weights, len, sums, states.stride)),
                Some(_) => with_rows!(s: S, count, |R| pages.mix_bytes::<S, R>(s, weights, len, sums, states.stride)),
            }
            pages.turn += 1;
        }
    }
}

/// Turns one query's scores into the words that [`Pages::mix`] takes.
#[inline(always)]
fn weigh<S: Vector>(s: S, states: &mut States, query: usize, scores: &mut [f32; CHUNK], seen: &Range<usize>) {
    hide_unseen(scores, seen);
    states.weigh(s, query, scores);
    if S::DOTS {
        for group in 0..CHUNK / GROUP {
            let pairs = to_pairs(&scores.as_chunks().0[group]);
            scores[group * PAIRS..][..PAIRS].copy_from_slice(bytemuck::cast_slice(&pairs));
        }
    }
}

/// Turns one query's products with the keys' bytes into the weights that [`Pages::mix_bytes`] takes.
#[inline(always)]
fn weigh_bytes<S: Vector>(
    s: S,
    states: &mut States,
    query: usize,
    scores: &mut [f32; CHUNK],
    seen: &Range<usize>,
    scales: &Scales,
) {
    multiply_each(scores, &scales.keys);
    hide_unseen(scores, seen);
    states.weigh(s, query, scores);
    multiply_each(scores, &scales.values);
}

#[inline(always)]
fn hide_unseen(scores: &mut [f32; CHUNK], seen: &Range<usize>) {
    if seen.len() < CHUNK {
        for (slot, score) in (0..CHUNK as u32).zip(scores.iter_mut()) {
            *score = if (seen.start as u32..seen.end as u32).contains(&slot) { *score } else { f32::NEG_INFINITY };
        }
    }
}

#[inline(always)]
fn multiply_each(scores: &mut [f32; CHUNK], scales: &[f32; CHUNK]) {
    for (score, scale) in scores.iter_mut().zip(scales) {
        *score *= scale;
    }
}
