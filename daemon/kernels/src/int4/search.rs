//! Finds the scale and the offset with which 4 bits come nearest to a group of weights.
//!
//! It tries a few grids around the one that just spans the group, and gives each the best scale for the codes that it
//! picks. The candidates are the lanes of plain arrays, so every kernel set finds the same one.

use std::array::from_fn;

use super::{Grid, Group, LARGEST_OFFSET, Levels, OutOfRange};
use crate::packing::GROUP;
use crate::quantize::{LEAST_SCALE, ROUNDER};

const LEVELS: [i8; 16] = Levels::Bell.table();
const STRETCHES: [f32; 4] = [0.92, 0.96, 1.0, 1.04];
const SHIFTS: [f32; 4] = [-1.5, -0.5, 0.5, 1.5];
/// An error counts by its weight's square, plus this many mean squares. Plain least squares would shrink the large
/// weights, which matter more to a model.
const LEAST_IMPORTANCE: f32 = 4.0;
const CANDIDATES: usize = STRETCHES.len() * SHIFTS.len();

#[inline(always)]
pub(super) fn fit(values: &[f32; GROUP]) -> Result<Group, OutOfRange> {
    let (scale, offset) = best_candidate(values);
    // The levels are symmetric, so a negative scale stands in for a negative offset.
    let grid = Grid::new(if offset < 0.0 { -scale } else { scale }, offset.abs() as u8)?;
    let (inverse, offset) = (grid.scale().recip(), f32::from(grid.offset()));
    let mut codes = [0; GROUP];
    for (code, value) in codes.iter_mut().zip(values) {
        let position = value * inverse - offset;
        *code = (1..LEVELS.len()).map(|upper| u32::from(position > midpoint(upper))).sum::<u32>() as u8;
    }
    Ok(Group { codes, grid })
}

/// Its scale, which is not a number if a value is none, and its offset.
#[inline(always)]
fn best_candidate(values: &[f32; GROUP]) -> (f32, f32) {
    let (mut least, mut greatest) = (0.0, 0.0);
    for &value in values {
        least = if value < least { value } else { least };
        greatest = if value > greatest { value } else { greatest };
    }
    let (reach, largest_offset) = (f32::from(LEVELS[15]), f32::from(LARGEST_OFFSET));
    let by_span = (greatest - least) / (2.0 * reach);
    let by_largest = f32::max(greatest, -least) / (reach + largest_offset);
    let spanning = by_span.max(by_largest).max(LEAST_SCALE);
    let inverses: [f32; CANDIDATES] = from_fn(|lane| (spanning * STRETCHES[lane / SHIFTS.len()]).recip());
    let offsets: [f32; CANDIDATES] = from_fn(|lane| {
        let centre = (greatest + least) / 2.0 * inverses[lane] + SHIFTS[lane % SHIFTS.len()];
        (centre + ROUNDER - ROUNDER).clamp(-largest_offset, largest_offset)
    });

    let (mut products, mut squares) = ([0.0; CANDIDATES], [f32::MIN_POSITIVE; CANDIDATES]);
    let mean_square = values.iter().map(|value| value * value).sum::<f32>() / GROUP as f32;
    for value in values {
        let importance = (LEAST_IMPORTANCE * mean_square + value * value) * inverses[0] * inverses[0];
        for lane in 0..CANDIDATES {
            let whole = nearest_level(value * inverses[lane] - offsets[lane]) + offsets[lane];
            products[lane] += importance * whole * value;
            squares[lane] += importance * whole * whole;
        }
    }
    // Least squares leave an error of the values' own squares, less this.
    let explained: [f32; CANDIDATES] = from_fn(|lane| products[lane] * products[lane] / squares[lane]);
    let best = (1..CANDIDATES).fold(0, |best, lane| if explained[lane] > explained[best] { lane } else { best });
    (products[best] / squares[best], offsets[best])
}

/// Between a level and the one below it.
#[inline(always)]
fn midpoint(upper: usize) -> f32 {
    f32::from(LEVELS[upper - 1] + LEVELS[upper]) / 2.0
}

#[inline(always)]
fn nearest_level(position: f32) -> f32 {
    let mut level = f32::from(LEVELS[8]);
    for (upper, &next) in LEVELS.iter().enumerate().skip(9) {
        level = if position.abs() > midpoint(upper) { f32::from(next) } else { level };
    }
    level.copysign(position)
}
