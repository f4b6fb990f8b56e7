//! Recurrent layers against plain arithmetic, on two sequences that go on in a second pass.

use kvlodge_kernels::{
    Blocks, Convolution, Cpu, Format, KvDtype, KvPool, Norm, Recurrence, RecurrentRows, Scan, StateHeads, StatePlan,
    StateUpdate,
};

use crate::{Table, check_every_set, dot, random, to_rows, to_table};

const TAPS: usize = 3;
const TOKENS: usize = 7;
/// Where the first pass ends: before the convolution has seen a whole window.
const CUT: usize = 1;
/// More channels than one task's, and values that end in a part of a strip.
const HEADS: StateHeads = StateHeads { keys: 3, values: 6, key_size: 20, value_size: 72 };
const STATE_BLOCKS: u32 = 10;

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

fn times(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a * b).collect()
}

/// Divides each part by the root of `epsilon` and its sum of squares over `count`.
fn normalized(values: &[f32], size: usize, count: usize, epsilon: f32) -> Vec<f32> {
    let part = |part: &[f32]| {
        let length = (dot(part, part) / count as f32 + epsilon).sqrt();
        part.iter().map(|value| value / length).collect::<Vec<_>>()
    };
    values.chunks(size).flat_map(part).collect()
}

fn convolved(convolution: Convolution, inputs: &Table) -> Table {
    let channels = HEADS.channels();
    let value = |row: usize, channel: usize| {
        let term =
            |back: usize| convolution.weights[(TAPS - 1 - back) * channels + channel] * inputs[row - back][channel];
        convolution.bias[channel] + (0..TAPS.min(row + 1)).map(term).sum::<f32>()
    };
    (0..inputs.len()).map(|row| (0..channels).map(|channel| value(row, channel)).collect()).collect()
}

/// One token. `columns` has a column of a matrix for each value.
fn scanned(scan: Scan, channels: &[f32], steps: &[f32], columns: &mut Table) -> Vec<f32> {
    let (size, key_width) = (HEADS.key_size, HEADS.key_width());
    let (queries, keys, values) = match scan.update {
        StateUpdate::Delta => {
            let unit = normalized(&channels[..2 * key_width], size, 1, 1e-6);
            let queries = unit[..key_width].iter().map(|value| value / (size as f32).sqrt()).collect();
            (queries, unit[key_width..].to_vec(), &channels[2 * key_width..])
        }
        StateUpdate::Mamba { .. } => {
            let (values, rest) = channels.split_at(HEADS.value_width());
            (rest[key_width..].to_vec(), rest[..key_width].to_vec(), values)
        }
    };
    let mut results = Vec::new();
    for (index, (column, value)) in columns.iter_mut().zip(values).enumerate() {
        let head = index / HEADS.value_size;
        let first = head / (HEADS.values / HEADS.keys) * size;
        let (query, key) = (&queries[first..first + size], &keys[first..first + size]);
        let step = (steps[head] + scan.step_bias[head]).exp().ln_1p();
        *column = times(column, &vec![(-scan.log_rates[head].exp() * step).exp(); size]);
        let (change, skipped) = match scan.update {
            StateUpdate::Delta => (sigmoid(steps[HEADS.values + head]) * (value - dot(key, column)), 0.0),
            StateUpdate::Mamba { skip } => (step * value, skip[head] * value),
        };
        *column = column.iter().zip(key).map(|(held, key)| held + key * change).collect();
        results.push(dot(query, column) + skipped);
    }
    results
}

fn expected(layer: Recurrence, inputs: &Table) -> Table {
    let (channels, width) = (HEADS.channels(), HEADS.value_width());
    let Some(scan) = layer.scan else {
        let products = inputs.iter().map(|row| times(&row[..channels], &row[2 * channels..])).collect();
        let convolved = convolved(layer.convolution, &products);
        return convolved.iter().zip(inputs).map(|(values, row)| times(values, &row[channels..])).collect();
    };
    let (mut columns, mut table) = (vec![vec![0.0; HEADS.key_size]; width], Table::new());
    for (values, row) in convolved(layer.convolution, inputs).into_iter().zip(inputs) {
        let activated: Vec<f32> = values.into_iter().map(silu).collect();
        let results = scanned(scan, &activated, &row[channels + width..], &mut columns);
        let gates: Vec<f32> = row[channels..].iter().copied().map(silu).collect();
        let norm = |values: &[f32], size: usize| {
            times(&normalized(values, size, size, scan.norm.epsilon), &scan.norm.gain.repeat(HEADS.values))
        };
        table.push(match scan.update {
            StateUpdate::Delta => times(&norm(&results, HEADS.value_size), &gates),
            StateUpdate::Mamba { .. } => norm(&times(&results, &gates), width / HEADS.keys),
        });
    }
    table
}

/// The second sequence goes on from a snapshot, which its first pass leaves behind.
fn computed(cpu: &mut Cpu, layer: Recurrence, [first, second]: &[Table; 2]) -> Table {
    let count = 3 * STATE_BLOCKS as usize;
    let mut pool = KvPool::by_block(cpu, &[], KvDtype::Bf16, Blocks { count, slots: 1, bytes: 4004 }).unwrap();
    let [own, other, snapshot] =
        [0, 1, 2].map(|first| (0..STATE_BLOCKS).rev().map(|at| 3 * at + first).collect::<Vec<_>>());
    let mut plan = StatePlan::new(2 * TOKENS, count);
    let mut rows = RecurrentRows::new(2 * TOKENS, HEADS.channels(), layer.scan.map(|scan| scan.heads)).unwrap();
    let mut pass = |plan: &StatePlan, inputs: Table| {
        cpu.recur(plan, layer, &mut to_rows(&inputs), &mut pool, &mut rows);
        to_table(&rows.results, inputs.len())
    };

    plan.add(true, [(CUT, &own[..])].into_iter());
    plan.add(true, [(2 * CUT, &snapshot[..]), (CUT + TOKENS, &other[..])].into_iter());
    let early = pass(&plan, [&first[..CUT], second].concat());
    plan.clear();
    plan.add(false, [(TOKENS - CUT, &own[..])].into_iter());
    plan.add(false, [(2 * (TOKENS - CUT), &snapshot[..])].into_iter());
    let late = pass(&plan, [&first[CUT..], &second[CUT..]].concat());
    assert_eq!(early[2 * CUT..], late[TOKENS - CUT..]);
    [&early[..CUT], &late[..TOKENS - CUT], &early[CUT..]].concat()
}

#[test]
fn recurrent_layers_match_plain_arithmetic_and_resume_with_the_same_bits() {
    let channels = HEADS.channels();
    let (weights, vectors) = (random(1, TAPS, channels).concat(), random(2, 5, channels));
    let convolution = Convolution { taps: TAPS, weights: &weights, bias: &vectors[0] };
    let scan = |update, gains: usize| {
        let norm = Norm { gain: &vectors[1][..gains], epsilon: 0.01 };
        Some(Scan { heads: HEADS, update, log_rates: &vectors[2], step_bias: &vectors[3], norm })
    };
    let mamba = scan(StateUpdate::Mamba { skip: &vectors[4] }, HEADS.value_width());
    let inputs = [3, 4].map(|seed| random(seed, TOKENS, 3 * channels));
    for scan in [None, scan(StateUpdate::Delta, HEADS.value_size), mamba] {
        let layer = Recurrence { convolution, scan, state_start: 5 };
        let expected = [expected(layer, &inputs[0]), expected(layer, &inputs[1])].concat();
        check_every_set(Format::Bf16, &expected, |cpu| computed(cpu, layer, &inputs));
    }
}

#[test]
#[should_panic = "no two states share a block"]
fn a_block_in_two_states_is_refused() {
    let mut plan = StatePlan::new(2, 3);
    plan.add(true, [(1, &[0, 1][..])].into_iter());
    plan.add(true, [(2, &[2, 1][..])].into_iter());
}
