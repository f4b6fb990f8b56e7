//! A position's logits have the same bits however they come about.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kvlodge_backend::{BlockId, Embedded, Run, Token};
use kvlodge_model::{Config, Kernels, Model, Options, Quantization};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::common::{BLOCK_SIZE, adapted, load, log_probabilities, options, tuned_kernels, whole};
use crate::generated::{REFERENCES, seeded};

/// Each sequence's parent, how many tokens it has in common with it, its length and its adapter, in units that a test
/// chooses. An activated adapter starts where its sequence departs.
const FAMILY: [(usize, usize, usize, Option<&str>); 9] = [
    (0, 0, 23, None),
    (0, 21, 23, None),
    (0, 21, 22, Some("activated")),
    (0, 7, 12, None),
    (3, 10, 11, None),
    (0, 1, 2, Some("activated")),
    (6, 0, 4, Some("plain")),
    (6, 3, 5, Some("plain")),
    (8, 0, 1, Some("stabilized")),
];

type Answers = BTreeMap<(usize, usize), Vec<u32>>;

fn sequences(model: &Model, unit: usize) -> Vec<Run> {
    let mut random = StdRng::seed_from_u64(0);
    let load = |name: &str| Arc::new(model.adapters.load(REFERENCES.adapters[name].as_adapter().path()).unwrap());
    let adapters: BTreeMap<_, _> = REFERENCES.adapters.keys().map(|name| (name.as_str(), load(name))).collect();
    let image = Embedded { start: unit / 2, rows: seeded("image", unit / 3 * 48).into() };
    let mut sequences: Vec<Run> = Vec::new();
    for (parent, common, len, adapter) in FAMILY {
        let mut tokens: Vec<Token> =
            sequences.get(parent).map_or(Vec::new(), |run| run.tokens[..common * unit].to_vec());
        tokens.resize_with(len * unit, || random.random_range(0..100));
        let adapter_from = if adapter == Some("activated") { common * unit } else { 0 };
        let adapter = adapter.map(|name| adapters[name].clone());
        sequences.push(Run { tokens, adapter, adapter_from, embedded: vec![image.clone()], ..Run::default() });
    }
    sequences
}

fn forward(model: &mut Model, runs: &[Run], owners: &[usize], answers: &mut Answers) {
    let mut keep = |run: usize, position, logits: &[f32]| {
        assert!(logits.iter().all(|logit| logit.is_finite()));
        answers.insert((owners[run], position), logits.iter().map(|logit| logit.to_bits()).collect());
    };
    model.backend.forward(runs, &mut keep).unwrap();
}

fn each_alone(model: &mut Model, unit: usize) -> Answers {
    let mut answers = Answers::new();
    for (index, sequence) in sequences(model, unit).into_iter().enumerate() {
        let Run { blocks, logit_rows, .. } = whole(&sequence.tokens);
        forward(model, &[Run { blocks, logit_rows, ..sequence }], &[index], &mut answers);
    }
    answers
}

/// Runs the sequences side by side in random pieces and blocks, each reusing what its parent has computed.
fn together(model: &mut Model, unit: usize, seed: u64) -> Answers {
    let (mut random, shape, sequences) = (StdRng::seed_from_u64(seed), model.backend.shape(), sequences(model, unit));
    let (size, mut answers) = (shape.block_size, Answers::new());
    let mut free: Vec<BlockId> = (0..shape.blocks as BlockId).collect();
    let poison = Embedded { start: 0, rows: vec![f32::NAN; 48 * size].into() };
    let leftovers = Run { tokens: vec![0; size], embedded: vec![poison], ..Run::default() };
    let leftovers: Vec<_> = free.iter().map(|&block| Run { blocks: vec![block], ..leftovers.clone() }).collect();
    forward(model, &leftovers, &[], &mut answers);
    free.shuffle(&mut random);

    let (mut done, mut tables) = (vec![0; FAMILY.len()], vec![Vec::new(); FAMILY.len()]);
    while done.iter().zip(&sequences).any(|(&done, sequence)| done < sequence.tokens.len()) {
        let (mut runs, mut owners) = (Vec::new(), Vec::new());
        let longest = [1, 1, 5, 3 * unit][random.random_range(0..4usize)];
        for (index, (parent, common, ..)) in FAMILY.into_iter().enumerate() {
            let (common, sequence) = (common * unit, &sequences[index]);
            if done[index] < common && done[parent] >= common {
                tables[index] = tables[parent][..common / size].to_vec();
                tables[index].extend(free.pop());
                if common % size > 0 {
                    let [from, to] = [parent, index].map(|which| tables[which][common / size]);
                    model.backend.copy(from, to, common % size).unwrap();
                }
                done[index] = common;
            }
            let (start, end) = (done[index], sequence.tokens.len().min(done[index] + random.random_range(0..=longest)));
            if start >= common && start < end {
                let missing = end.div_ceil(size).saturating_sub(tables[index].len());
                tables[index].extend(free.split_off(free.len() - missing));
                let (tokens, logit_rows) = (sequence.tokens[start..end].to_vec(), random.random_range(0..=end - start));
                runs.push(Run { tokens, start, blocks: tables[index].clone(), logit_rows, ..sequence.clone() });
                owners.push(index);
            }
        }
        forward(model, &runs, &owners, &mut answers);
        owners.iter().zip(&runs).for_each(|(&index, run)| done[index] += run.tokens.len());
    }
    answers
}

fn assert_same_bits(family: &str, usual: Options, unit: usize, variants: &[(usize, usize)]) {
    let folder = REFERENCES.models["llama"].with(serde_json::json!({"model_type": family, "sliding_window": 3 * unit}));
    let folder = folder.as_model();
    let load = |block_size: usize, threads| {
        let blocks = (50 * unit).div_ceil(block_size) + 2 * FAMILY.len();
        load(folder.path(), &Options { blocks, block_size, threads, ..usual }).unwrap()
    };
    let expected = each_alone(&mut load(BLOCK_SIZE, 1), unit);
    for (seed, &(block_size, threads)) in (0..).zip(variants) {
        let got = together(&mut load(block_size, threads), unit, seed);
        assert!(got.len() > 5 * unit);
        for (place, bits) in got {
            assert!(
                bits == expected[&place],
                "{place:?} differs: blocks of {block_size}, {threads} threads, {usual:?}"
            );
        }
    }
}

#[test]
fn cuts_batches_shared_prefixes_adapters_blocks_and_threads_change_no_bit() {
    for kernels in tuned_kernels() {
        for quantization in [Quantization::None, Quantization::Int8] {
            let options = Options { quantization, ..options(kernels) };
            assert_same_bits("llama", options, 103, &[(16, 2), (48, 5), (7, 1)]);
            assert_same_bits("mistral", options, 31, &[(16, 3), (1, 2)]);
        }
    }
}

#[test]
fn nor_on_the_other_kernels() {
    assert_same_bits("llama", options(Kernels::Arrays), 4, &[(16, 2)]);
    assert_same_bits("llama", options(Kernels::Portable), 4, &[(16, 1), (7, 1)]);
    assert_same_bits("mistral", options(Kernels::Portable), 4, &[(1, 1)]);
}

#[test]
fn an_exported_block_gives_the_same_bits_elsewhere() {
    let (folder, tokens) = (REFERENCES.models["llama"].as_model(), &REFERENCES.tokens);
    let mut seen = BTreeSet::new();
    for (kernels, block_size) in Kernels::available().into_iter().flat_map(|kernels| [(kernels, 32), (kernels, 7)]) {
        let load = |blocks, threads| load(folder.path(), &Options { blocks, block_size, threads, ..options(kernels) });
        let (mut here, mut there) = (load(16, 1).unwrap(), load(21, 2).unwrap());
        assert_eq!(here.numerics, there.numerics);
        assert!(seen.insert(here.numerics));

        let (kept, moved): (_, Vec<BlockId>) = (tokens.len() / block_size, (0..21).rev().collect());
        let start = kept * block_size;
        let expected = log_probabilities(&mut here, Run { blocks: (0..16).collect(), ..whole(tokens) });
        for (from, &to) in (0..).zip(&moved[..kept]) {
            let bytes = here.backend.export(from).unwrap();
            assert_eq!(bytes.len(), block_size * Config::read(folder.path()).unwrap().kv_bytes_per_token());
            assert!(there.backend.import(to, &bytes[1..]).is_err() && there.backend.import(21, &bytes).is_err());
            // Whatever was imported, it is only leftovers to the block's next user.
            there.backend.import(moved[kept], &vec![0xff; bytes.len()]).unwrap();
            there.backend.import(to, &bytes).unwrap();
        }
        let got = log_probabilities(&mut there, Run { start, blocks: moved, ..whole(&tokens[start..]) });
        assert_eq!(got, expected[start..]);
    }
}

#[test]
fn a_step_allocates_nothing() {
    let (folder, adapter) = (REFERENCES.models["llama"].as_model(), REFERENCES.adapters["activated"].as_adapter());
    for kernels in tuned_kernels() {
        // Only this thread's allocations are counted, so it does all the work.
        let mut model = load(folder.path(), &Options { threads: 1, ..options(kernels) }).unwrap();
        let run = adapted(whole(&REFERENCES.tokens), model.adapters.load(adapter.path()).unwrap());
        let runs = [Run { blocks: (20..30).collect(), ..run.clone() }, run];
        let mut rows = 0;
        let counted = allocation_counter::measure(|| model.backend.forward(&runs, &mut |_, _, _| rows += 1).unwrap());
        assert_eq!((counted.count_total, rows), (0, 2 * REFERENCES.tokens.len()));
    }
}

#[test]
fn a_step_that_breaks_the_contract_is_refused() {
    let (folder, adapter) = (REFERENCES.models["llama"].as_model(), REFERENCES.adapters["plain"].as_adapter());
    let foreign = load(folder.path(), &options(Kernels::Arrays)).unwrap().adapters;
    for kernels in Kernels::available() {
        let mut model = load(folder.path(), &options(kernels)).unwrap();
        for (run, cause) in [
            (whole(&[101]), "outside the vocabulary"),
            (Run { blocks: vec![32], ..whole(&[1]) }, "outside the pool"),
            (Run { start: BLOCK_SIZE, ..whole(&[1]) }, "too few blocks"),
            (adapted(whole(&[1]), foreign.load(adapter.path()).unwrap()), "another back end"),
        ] {
            let error = model.backend.forward(&[run], &mut |_, _, _| panic!("it ran")).unwrap_err();
            assert!(error.0.contains(cause), "{error}");
        }
        assert!(model.backend.copy(0, 32, 1).is_err());
    }
}
