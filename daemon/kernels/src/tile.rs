//! The innermost loops: a few rows times two vectors of columns, summed in registers.

#![expect(clippy::needless_range_loop, reason = "constant indices are what keeps a tile in registers")]

use std::hint::black_box;
use std::ops::Range;

use crate::packing::{Format, QUADS};
use crate::vector::{Vector, prefetch};

/// Evaluates `$body`, compiled for `$s`, with the constant `$R` equal to `$rows`.
macro_rules! with_rows {
    ($s:ident: $S:ident, $rows:expr, |$R:ident| $body:expr) => {
        with_rows!($s: $S, $rows, |$R| $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($s:ident: $S:ident, $rows:expr, |$R:ident| $body:expr, $($count:literal)*) => {
        match $rows {
            $($count if const { $count <= $S::TILE_ROWS } => {
                const $R: usize = $count;
                $crate::set::compiled_for!($s, $body)
            })*
            _ => unreachable!("a tile has too many rows"),
        }
    };
}

pub(crate) use with_rows;

/// Memory that will be needed soon, fetched two lines a step while a tile computes.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    pub at: [*const u8; 2],
    /// In bytes.
    pub step: usize,
}

impl Ahead {
    /// Fetches consecutive memory.
    #[inline(always)]
    pub fn along(start: *const u32, step: usize) -> Self {
        Self { at: [start.cast(), start.wrapping_byte_add(step / 2).cast()], step }
    }

    #[inline(always)]
    fn fetch(&mut self) {
        for at in &mut self.at {
            prefetch(*at);
            *at = at.wrapping_add(self.step);
        }
    }
}

/// Vectors of bf16 pairs, `stride` words apart, for a tile's left and right columns.
pub(crate) struct Columns<'a> {
    pub words: [&'a [u32]; 2],
    pub stride: usize,
    pub steps: usize,
}

pub(crate) struct Tile<S: Vector, const R: usize> {
    s: S,
    sums: [[S::V; 2]; R],
}

impl<S: Vector, const R: usize> Tile<S, R> {
    #[inline(always)]
    fn rows() -> Range<usize> {
        0..if S::IN_REGISTERS { R } else { black_box(R) }
    }

    #[inline(always)]
    pub fn zero(s: S) -> Self {
        Self { s, sums: [[s.splat(0.0); 2]; R] }
    }

    #[inline(always)]
    pub fn load(s: S, from: &[f32], stride: usize) -> Self {
        assert!((R - 1) * stride + 2 * S::LANES <= from.len());
        let mut tile = Self::zero(s);
        for row in Self::rows() {
            // SAFETY: the assertion covers the last row.
            let from = unsafe { from.get_unchecked(row * stride..).get_unchecked(..2 * S::LANES) };
            tile.sums[row] = [s.load(from), s.load(&from[S::LANES..])];
        }
        tile
    }

    #[inline(always)]
    pub fn store(&self, to: &mut [f32], stride: usize) {
        assert!((R - 1) * stride + 2 * S::LANES <= to.len());
        for row in Self::rows() {
            // SAFETY: the assertion covers the last row.
            let to = unsafe { to.get_unchecked_mut(row * stride..).get_unchecked_mut(..2 * S::LANES) };
            self.s.store(to, self.sums[row][0]);
            self.s.store(&mut to[S::LANES..], self.sums[row][1]);
        }
    }

    /// Adds the products of `rows`, which are `row_stride` words apart, and `columns`, one pair of inputs a step. The
    /// rows hold floats, or with [`Vector::DOTS`] bf16 pairs.
    #[inline(always)]
    pub fn add_pairs(&mut self, rows: &[u32], row_stride: usize, columns: Columns, ahead: &mut Ahead) {
        let (s, Columns { words: [left, right], stride, steps }) = (self.s, columns);
        let step_words = if S::DOTS { 1 } else { 2 };
        assert!(steps > 0 && (R - 1) * row_stride + steps * step_words <= rows.len());
        assert!((steps - 1) * stride + S::LANES <= left.len().min(right.len()));
        // Unrolling, or keeping the pairs for their second halves, would take more registers than there are.
        let (steps, again) = (black_box(steps), [black_box(left), black_box(right)]);
        for step in 0..steps {
            ahead.fetch();
            for word in 0..step_words {
                let mut weights = [s.splat(0.0); 2];
                for side in 0..2 {
                    let words = if word == 0 { [left, right] } else { again }[side];
                    // SAFETY: the second assertion covers the last step.
                    let pairs = s.load(unsafe { words.get_unchecked(step * stride..).get_unchecked(..S::LANES) });
                    weights[side] = match word {
                        _ if S::DOTS => pairs,
                        0 => s.low(pairs),
                        _ => s.high(pairs),
                    };
                }
                for row in Self::rows() {
                    // SAFETY: the first assertion covers the last row's last word.
                    let input =
                        s.splat_bits(unsafe { *rows.get_unchecked(row * row_stride + step * step_words + word) });
                    for side in 0..2 {
                        let sum = &mut self.sums[row][side];
                        *sum = match S::DOTS {
                            true => s.dot_pairs(*sum, weights[side], input),
                            false => s.mul_add(weights[side], input, *sum),
                        };
                    }
                }
            }
        }
    }

    /// Adds the product of one group in [`Format::Int8`] to `sums`, whose rows are `stride` apart. The integer sums take
    /// up the registers, so the floats stay in memory.
    #[inline(always)]
    pub fn add_quads(s: S, sums: &mut [f32], stride: usize, rows: &[u32], panel: &[u32], ahead: &mut Ahead) {
        let row_words = Format::Int8.row_words::<S>();
        let (rows, panel) = (&rows[..R * row_words], &panel[..Format::Int8.panel_vectors() * S::LANES]);
        let mut integers = Self::zero(s).sums;
        for row in Self::rows() {
            integers[row] = [s.splat_bits(rows[row * row_words + QUADS + 1]); 2];
        }
        for step in 0..QUADS {
            ahead.fetch();
            let weights = [s.load(&panel[2 * step * S::LANES..]), s.load(&panel[(2 * step + 1) * S::LANES..])];
            for row in Self::rows() {
                let input = s.splat_bits(rows[row * row_words + step]);
                for side in 0..2 {
                    integers[row][side] = s.dot_quads(integers[row][side], weights[side], input);
                }
            }
        }
        let scales = s.load(&panel[2 * QUADS * S::LANES..]);
        let scales = [s.low(scales), s.high(scales)];
        for row in Self::rows() {
            let row_scale = s.splat_bits(rows[row * row_words + QUADS]);
            for side in 0..2 {
                let sum = &mut sums[row * stride + side * S::LANES..];
                let total = s.mul(s.quad_totals(integers[row][side]), scales[side]);
                s.store(sum, s.mul_add(total, row_scale, s.load(sum)));
            }
        }
    }
}
