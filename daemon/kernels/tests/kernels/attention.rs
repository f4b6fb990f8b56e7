use kvlodge_kernels::{Attention, BlockTable, Context, Cpu, Format, Heads, KvDtype, KvPool, Rotation, Rows};

use crate::{Table, check_every_set, check_every_set_within, dot, random, to_rows, to_table};

/// For keys of up to 16, whose steps in int8 are a few hundredths of a score.
const INT8_TOLERANCE: f32 = 0.05;

/// Stores one sequence, unrotated, and checks the attention of its `asked` positions.
fn check(heads: Heads, block_size: usize, window: usize, asked: &[usize]) {
    check_with_sinks(heads, block_size, window, &[], asked);
}

fn check_with_sinks(heads: Heads, block_size: usize, window: usize, sinks: &[f32], asked: &[usize]) {
    let (len, size) = (asked[asked.len() - 1] + 1, heads.size);
    let mut qkv = random(1, len, heads.width());
    // Keys that grow make later scores outrun the earlier ones' reference.
    for (position, row) in qkv.iter_mut().enumerate() {
        row[heads.queries * size..][..heads.kv * size]
            .iter_mut()
            .for_each(|key| *key *= (1 << (position * 5 / len)) as f32);
    }
    let attend = |&position: &usize| {
        let seen = &qkv[(position + 1).saturating_sub(window)..=position];
        let head = |query: usize| {
            let key = (heads.queries + query / (heads.queries / heads.kv)) * size;
            let score =
                |row: &Vec<f32>| dot(&qkv[position][query * size..][..size], &row[key..]) / (size as f32).sqrt();
            let weights: Vec<f32> = seen.iter().map(|row| score(row).exp()).collect();
            let column = |at: usize| seen.iter().map(|row| row[key + heads.kv * size + at]).collect::<Vec<_>>();
            let total = dot(&weights, &vec![1.0; len]) + sinks.get(query).map_or(0.0, |sink| sink.exp());
            (0..size).map(|at| dot(&weights, &column(at)) / total).collect::<Vec<_>>()
        };
        (0..heads.queries).flat_map(head).collect()
    };
    let expected: Table = asked.iter().map(attend).collect();

    let blocks: Vec<u32> = (0..len.div_ceil(block_size) as u32).rev().collect();
    let angles = &to_rows(&vec![[vec![1.0; size / 2], vec![0.0; size / 2]].concat(); len]);
    let compute = |cpu: &mut Cpu, dtype| {
        let mut pool = KvPool::new(cpu, heads, dtype, 2, blocks.len() * block_size).unwrap();
        let (mut step, mut queries) = (Attention::new(cpu, heads, block_size, len).unwrap(), to_rows(&qkv));
        let tables = &|_| BlockTable::whole(&blocks);
        step.plan(&mut (0..len).map(|position| (0, position)), tables);
        cpu.store(&step, &mut queries, Rotation::plain(angles), &mut pool, 1);
        asked.iter().enumerate().for_each(|(row, &position)| queries.copy_row(position, row));
        step.plan(&mut asked.iter().map(|&position| (0, position)), tables);
        let mut output = Rows::new(asked.len(), heads.queries * size).unwrap();
        cpu.attend(&step, Context { pool: &pool, layer: 1, tables, window, sinks, queries: &queries }, &mut output);
        to_table(&output, asked.len())
    };
    check_every_set(Format::Bf16, &expected, |cpu| compute(cpu, KvDtype::Bf16));
    check_every_set_within(Format::Bf16, &expected, INT8_TOLERANCE, |cpu| compute(cpu, KvDtype::Int8));
}

#[test]
fn every_position_of_a_short_sequence_attends() {
    check(Heads { queries: 6, kv: 2, size: 16 }, 16, usize::MAX, &(0..70).collect::<Vec<_>>());
}

#[test]
fn every_count_of_queries_attends() {
    for queries in 1..=13 {
        check(Heads { queries, kv: 1, size: 6 }, 32, usize::MAX, &[70]);
    }
}

#[test]
fn long_sequences_attend() {
    check(Heads { queries: 2, kv: 1, size: 80 }, 16, usize::MAX, &[255, 256, 2047, 2048, 2400]);
}

#[test]
fn the_largest_heads_attend() {
    check(Heads { queries: 16, kv: 1, size: 512 }, 16, usize::MAX, &[0, 1, 2, 3, 4, 5, 6, 70]);
}

#[test]
fn sinks_take_their_share_of_a_softmax_however_large_or_small() {
    let heads = Heads { queries: 4, kv: 2, size: 16 };
    check_with_sinks(heads, 16, usize::MAX, &[-200.0, 0.5, 9.0, 200.0], &[0, 5, 300, 620]);
}

#[test]
fn windows_and_odd_blocks_attend() {
    for (block_size, window) in [(1, 1), (5, 64), (48, 300)] {
        check(Heads { queries: 2, kv: 2, size: 34 }, block_size, window, &[0, 63, 64, 127, 300, 620]);
    }
}
