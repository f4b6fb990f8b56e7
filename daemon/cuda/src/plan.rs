//! Cuts a batch's attention into tiles, so that a shared prefix is read once and a few long contexts fill the GPU.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::Stretch;

const LEAST_SHARED: usize = 64;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    first_member: u32,
    members: u32,
    table: i32,
    from: u32,
    to: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Member {
    row: u32,
    /// `u32::MAX` for a row that is in this tile alone.
    partial: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Merge {
    row: u32,
    first_partial: u32,
    partials: u32,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// Those of one width after those of another.
    pub tiles: Vec<Tile>,
    /// How many there are of each width.
    pub tile_counts: Vec<usize>,
    pub members: Vec<Member>,
    pub merges: Vec<Merge>,
}

/// The tiles of one attention kernel.
#[derive(Clone, Copy)]
pub struct Width {
    pub rows: usize,
    /// Keys that the kernel takes at a time.
    pub stage_keys: usize,
    /// How many tiles the GPU works on at once.
    pub resident_tiles: usize,
}

/// Rows, each with its position, that attend to the same positions of one stretch's table.
struct Unit {
    rows: Vec<(usize, usize)>,
    stretch: usize,
    keys: Range<usize>,
}

pub struct Planner<'a> {
    pub stretches: &'a [Stretch<'a>],
    /// Where each stretch's table starts among all, or would if it reached back to the first position.
    pub tables: &'a [i32],
    pub block_size: usize,
    /// From the narrowest to the widest.
    pub widths: &'a [Width],
    pub window: usize,
    pub most_partials: usize,
}

impl Planner<'_> {
    pub fn plan(&self) -> Plan {
        let fits =
            |plan: &Plan| plan.merges.iter().map(|merge| merge.partials as usize).sum::<usize>() <= self.most_partials;
        let mut attempts = [true, false].into_iter().map(|shares| self.tiles(&self.units(shares), true));
        attempts.find(fits).unwrap_or_else(|| self.tiles(&self.units(false), false))
    }

    fn units(&self, shares: bool) -> Vec<Unit> {
        let first_rows: Vec<usize> =
            self.stretches.iter().scan(0, |row, stretch| Some(std::mem::replace(row, *row + stretch.len))).collect();
        let widest = self.widths[self.widths.len() - 1].rows;
        let mut units = Vec::new();
        let mut add = |group: &[usize], keys: Range<usize>| {
            let rows_of = |&index: &usize| (first_rows[index]..).zip(self.stretches[index].positions());
            // A row whose window starts later needs none of these keys.
            let rows: Vec<_> = group.iter().flat_map(rows_of).filter(|row| self.oldest(row.1) < keys.end).collect();
            for rows in rows.chunks(widest) {
                // Stretches that share tokens may each have their own copy of a window. The earliest reaches furthest back.
                let &(earliest_row, earliest) = rows.iter().min_by_key(|row| row.1).expect("no chunk is empty");
                let stretch = first_rows.partition_point(|&first| first <= earliest_row) - 1;
                let from = self.oldest(earliest).max(keys.start);
                let to = rows.iter().map(|row| row.1 + 1).fold(0, usize::max).min(keys.end);
                units.push(Unit { rows: rows.to_vec(), stretch, keys: from..to });
            }
        };

        // A stretch that fills tiles by itself gains nothing from company.
        let (mut short, long): (Vec<usize>, Vec<usize>) =
            (0..self.stretches.len()).partition(|&index| shares && self.stretches[index].len < widest);
        for index in long {
            add(&[index], 0..usize::MAX);
        }
        let past = |index: usize| &self.stretches[index].table[..self.stretches[index].start / self.block_size];
        short.sort_unstable_by_key(|&index| past(index));
        // Each is a branch of the tree of prefixes, and the position up to which its keys have been dealt with.
        let mut branches = vec![(&short[..], 0)];
        while let Some((branch, mut done)) = branches.pop() {
            let &[first, .., last] = branch else {
                add(branch, done..usize::MAX);
                continue;
            };
            let common = past(first).iter().zip(past(last)).take_while(|(a, b)| a == b).count();
            if common * self.block_size >= done + LEAST_SHARED {
                add(branch, done..common * self.block_size);
                done = common * self.block_size;
            }
            let next = |index: &usize| past(*index).get(common);
            branches.extend(branch.chunk_by(|a, b| next(a).is_some() && next(a) == next(b)).map(|twig| (twig, done)));
        }
        units
    }

    fn oldest(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window)
    }

    fn tiles(&self, units: &[Unit], splits: bool) -> Plan {
        let mut plan = Plan::default();
        let mut pieces = Vec::new();
        let mut narrower = 0;
        for width in self.widths {
            let own: Vec<_> =
                units.iter().filter(|unit| (narrower + 1..=width.rows).contains(&unit.rows.len())).collect();
            let own_pieces = cut(&own, if splits { width.resident_tiles } else { 1 }, width.stage_keys);
            plan.tile_counts.push(own_pieces.len());
            pieces.extend(own_pieces);
            narrower = width.rows;
        }

        let mut counts = vec![0; self.stretches.iter().map(|stretch| stretch.len).sum()];
        for (row, _) in pieces.iter().flat_map(|(unit, _)| &unit.rows) {
            counts[*row] += 1;
        }
        let mut next_partials = vec![None; counts.len()];
        let mut first_partial = 0;
        for (row, &partials) in counts.iter().enumerate().filter(|(_, partials)| **partials > 1) {
            plan.merges.push(Merge { row: row as u32, first_partial, partials });
            next_partials[row] = Some(first_partial..);
            first_partial += partials;
        }
        for (unit, keys) in pieces {
            let [first_member, members, from, to] =
                [plan.members.len(), unit.rows.len(), keys.start, keys.end].map(|n| n as u32);
            plan.tiles.push(Tile { first_member, members, table: self.tables[unit.stretch], from, to });
            for &(row, _) in &unit.rows {
                let partial = match &mut next_partials[row] {
                    Some(unused) => unused.next().unwrap_or(u32::MAX),
                    None => u32::MAX,
                };
                plan.members.push(Member { row: row as u32, partial });
            }
        }
        plan
    }
}

/// Cuts the longer units into equal pieces, so that there are nearly `resident` in all. A few more would leave most of
/// the GPU idle while it ends on them.
fn cut<'a>(units: &[&'a Unit], resident: usize, stage_keys: usize) -> Vec<(&'a Unit, Range<usize>)> {
    let all_keys: usize = units.iter().map(|unit| unit.keys.len()).sum();
    let mut pieces = Vec::new();
    for &unit in units {
        let Range { start, end } = unit.keys;
        let piece_count = ((end - start) * resident / all_keys).max(1);
        let len = (end - start).div_ceil(piece_count).next_multiple_of(stage_keys);
        pieces.extend((start..end).step_by(len).map(|from| (unit, from..end.min(from + len))));
    }
    // The longest start first, for the same reason.
    pieces.sort_by_key(|(_, keys)| std::cmp::Reverse(keys.len()));
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(stretches: &[Stretch], most_partials: usize) -> Plan {
        let tables = &vec![0; stretches.len()];
        let block_size = 16;
        let widths = &[Width { rows: 16, stage_keys: 64, resident_tiles: 66 }];
        let window = usize::MAX;
        Planner { stretches, tables, block_size, widths, window, most_partials }.plan()
    }

    fn keys_read(plan: &Plan) -> u32 {
        plan.tiles.iter().map(|tile| tile.to - tile.from).sum()
    }

    /// Sixteen streams share 4,096 positions, each half of them 160 more, and each has 17 of its own.
    fn family() -> Vec<Vec<u32>> {
        let table = |stream: u32| (0..256).chain((0..10).map(move |block| 300 + stream % 2 * 10 + block));
        (0..16).map(|stream| table(stream).chain([400 + 2 * stream, 401 + 2 * stream]).collect()).collect()
    }

    #[test]
    fn a_shared_prefix_is_read_once_at_every_depth_and_split_over_the_gpu() {
        let tables = family();
        let plan = plan(
            &tables.iter().map(|table| Stretch { start: 4272, len: 1, table, windowed: None }).collect::<Vec<_>>(),
            1000,
        );
        assert_eq!(keys_read(&plan), 4096 + 2 * 160 + 16 * 17);
        assert_eq!(plan.tiles.len(), 32 + 2 * 2 + 16);
    }

    #[test]
    fn sharing_and_then_splitting_give_way_when_their_partial_results_do_not_fit() {
        let tables = family();
        let stretches: Vec<_> =
            tables.iter().map(|table| Stretch { start: 4272, len: 1, table, windowed: None }).collect();
        let [unshared, unsplit] = [100, 10].map(|most_partials| plan(&stretches, most_partials));
        assert_eq!((keys_read(&unshared), unshared.merges.len()), (16 * 4273, 16));
        assert_eq!((keys_read(&unsplit), unsplit.merges.len()), (16 * 4273, 0));
    }

    #[test]
    fn a_long_prompt_is_not_split_and_reads_no_later_key() {
        let plan = plan(&[Stretch { start: 0, len: 4096, table: &[0; 256], windowed: None }], 1000);
        assert_eq!((plan.tiles.len(), plan.merges.len()), (256, 0));
        assert_eq!(keys_read(&plan), (1..=256).map(|tile| 16 * tile).sum::<u32>());
    }
}
