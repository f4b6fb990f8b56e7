//! Takes a team of queries through one head's keys and values.

use std::ops::Range;

use super::plan::{Entry, Plan};
use super::state::States;
use super::{CHUNK, Context, SPAN, STRIPES};
use crate::kv::{Heads, PAGE};
use crate::memory::CACHE_LINE;
use crate::packing::{Format, GROUP, PAIRS, padded, to_pairs};
use crate::set::compiled_for;
use crate::tile::{Ahead, Columns, Tile, with_rows};
use crate::vector::{MOST_TILE_ROWS, Vector, prefetch};

const PAGES: usize = CHUNK / PAGE;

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
        PAGES * heads.page_words() + GROUP
    }
}

/// A chunk's keys and values.
struct Pages<'a> {
    head_size: usize,
    /// Each from its page's start to the end of the memory.
    words: [&'a [u32]; PAGES],
    /// The pages that are likely to follow.
    next: [*const u32; PAGES],
    /// The tiles fetch those between them: the one in turn, and how many bytes it fetches where it reads a line.
    turn: usize,
    pace: usize,
}

impl Fold<'_> {
    fn per_row(&self) -> usize {
        self.heads.queries / self.heads.kv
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
                    let words = &mut queries[(group * count + query) * Format::Bf16.row_words::<S>()..];
                    Format::Bf16.encode(s, &padded(values), words);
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
        let (words_of_pages, next) = self.pages((self.context.tables)(entries[0].sequence), start, gathered);
        let pace = CACHE_LINE.div_ceil(tiles);
        let mut pages = Pages { head_size: self.heads.size, words: words_of_pages, next, turn: 0, pace };
        if start == 0 {
            pages.fetch(self.seen(&entries[entries.len() - 1], start).end);
        }
        let (row_words, per_row) = (Format::Bf16.row_words::<S>(), self.per_row());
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
            with_rows!(s: S, count, |R| pages.score::<S, R>(s, rows, group_stride, len, scores));
            compiled_for!(s, {
                for (query, (scores, seen)) in (top..).zip(scores.as_chunks_mut().0.iter_mut().zip(&seen[..count])) {
                    weigh(s, states, query, scores, seen);
                }
            });
            let (weights, sums) = (bytemuck::cast_slice(scores), &mut states.floats[top * states.stride..]);
            with_rows!(s: S, count, |R| pages.mix::<S, R>(s, weights, len, sums, states.stride));
            pages.turn += 1;
        }
    }

    /// A chunk's pages, and those that are likely to follow.
    fn pages<'p>(
        &'p self,
        table: &[u32],
        start: usize,
        gathered: &'p mut [u32],
    ) -> ([&'p [u32]; PAGES], [*const u32; PAGES]) {
        let Context { pool, layer, .. } = self.context;
        let (heads, last) = (self.heads, table.len() * self.plan.block_size - 1);
        let page_of = |slot: usize| &pool.words[pool.layout.page(layer, self.head, slot)..];
        if self.plan.block_size.is_multiple_of(PAGE) {
            // Past the table's end any page will do, since no query sees it.
            let page = |index: usize| page_of(self.plan.slot(table, last.min(start + index * PAGE)));
            let next = std::array::from_fn(|index| page(PAGES + index).as_ptr());
            return (std::array::from_fn(page), next);
        }
        gathered.fill(0);
        for (index, position) in (start..=last).take(CHUNK).enumerate() {
            let slot = self.plan.slot(table, position);
            let source: &[u16] = bytemuck::cast_slice(page_of(slot));
            let target: &mut [u16] = bytemuck::cast_slice_mut(&mut gathered[index / PAGE * heads.page_words()..]);
            heads.halves(slot).zip(heads.halves(index)).for_each(|(from, to)| target[to] = source[from]);
        }
        let words = std::array::from_fn(|index| &gathered[index * heads.page_words()..]);
        (words, words.map(<[u32]>::as_ptr))
    }
}

/// Turns one query's scores into the words that [`Pages::mix`] takes.
#[inline(always)]
fn weigh<S: Vector>(s: S, states: &mut States, query: usize, scores: &mut [f32; CHUNK], seen: &Range<usize>) {
    if seen.len() < CHUNK {
        for (slot, score) in (0..CHUNK as u32).zip(scores.iter_mut()) {
            *score = if (seen.start as u32..seen.end as u32).contains(&slot) { *score } else { f32::NEG_INFINITY };
        }
    }
    states.weigh(s, query, scores);
    if S::DOTS {
        for group in 0..CHUNK / GROUP {
            let pairs = to_pairs(&scores.as_chunks().0[group]);
            scores[group * PAIRS..][..PAIRS].copy_from_slice(bytemuck::cast_slice(&pairs));
        }
    }
}

impl Pages<'_> {
    /// The words of a page's keys, and of its values.
    #[inline(always)]
    fn half(&self) -> usize {
        PAGE * self.head_size / 2
    }

    /// Fetches the first `len` slots at once, which nothing has asked for while it computed.
    fn fetch(&self, len: usize) {
        for words in &self.words[..len.div_ceil(PAGE)] {
            words[..2 * self.half()]
                .chunks(CACHE_LINE / size_of::<u32>())
                .for_each(|line| prefetch(line.as_ptr().cast()));
        }
    }

    /// Where the tile in turn fetches from one half of a next page, once it has read `lines` of this page's.
    #[inline(always)]
    fn next(&self, page: usize, values: bool, lines: usize) -> *const u32 {
        let half = self.next[page].wrapping_add(if values { self.half() } else { 0 });
        half.wrapping_byte_add((self.turn * self.head_size / 2 + lines) * self.pace)
    }

    /// Multiplies queries by the first `len` keys.
    #[inline(always)]
    fn score<S: Vector, const R: usize>(
        &self,
        s: S,
        rows: &[u32],
        group_stride: usize,
        len: usize,
        scores: &mut [f32],
    ) {
        let keys = |slot: usize| &self.words[slot / PAGE][slot % PAGE..];
        for slot in (0..len).step_by(2 * S::LANES) {
            let (left, right) = (keys(slot), keys(slot + S::LANES));
            let next = (self.next(slot / PAGE, false, 0), self.next((slot + S::LANES) / PAGE, false, 0));
            let (mut tile, mut ahead) = (Tile::<S, R>::zero(s), Ahead::along_both(next.0, next.1, self.pace));
            for (group, pair) in (0..self.head_size / 2).step_by(PAIRS).enumerate() {
                let steps = PAIRS.min(self.head_size / 2 - pair);
                let columns = Columns { words: [&left[pair * PAGE..], &right[pair * PAGE..]], stride: PAGE, steps };
                tile.add_pairs(&rows[group * group_stride..], Format::Bf16.row_words::<S>(), columns, &mut ahead);
            }
            tile.store(&mut scores[slot..], CHUNK);
        }
    }

    /// Adds the first `len` values, weighted, to `sums`.
    #[inline(always)]
    fn mix<S: Vector, const R: usize>(&self, s: S, weights: &[u32], len: usize, sums: &mut [f32], stride: usize) {
        let page_weights = if S::DOTS { PAGE / 2 } else { PAGE };
        for dimension in (0..self.head_size).step_by(2 * S::LANES) {
            let mut tile = Tile::<S, R>::load(s, &sums[dimension..], stride);
            for page in 0..len.div_ceil(PAGE) {
                let values = &self.words[page][self.half() + dimension..];
                let next = self.next(page, true, dimension / 2);
                let columns = Columns { words: [values, &values[S::LANES..]], stride: self.head_size, steps: PAGE / 2 };
                let mut ahead = Ahead::along(next, self.pace * 2 * size_of::<S::V>() / CACHE_LINE);
                tile.add_pairs(&weights[page * page_weights..], CHUNK, columns, &mut ahead);
            }
            tile.store(&mut sums[dimension..], stride);
        }
    }
}
