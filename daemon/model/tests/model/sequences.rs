//! A family of sequences that share beginnings, run alone or in ragged batches over scattered blocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvlodge_backend::{BlockId, Embedded, Run, Token};
use kvlodge_model::Model;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::common::whole;
use crate::generated::{Case, seeded};

/// Each sequence's parent, how many tokens it has in common with it, its length and its adapter, in units that a test
/// chooses. An activated adapter starts where its sequence departs.
pub const FAMILY: [(usize, usize, usize, Option<&str>); 9] = [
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

pub type Adapters = BTreeMap<String, Case>;
pub type Answers = BTreeMap<(usize, usize), Vec<u32>>;

fn sequences(model: &Model, adapters: &Adapters, unit: usize) -> Vec<Run> {
    let mut random = StdRng::seed_from_u64(0);
    let load = |name: &str| Arc::new(model.adapters.load(adapters[name].as_adapter().path()).unwrap());
    let adapters: BTreeMap<_, _> = adapters.keys().map(|name| (name.as_str(), load(name))).collect();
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

pub fn each_alone(model: &mut Model, adapters: &Adapters, unit: usize) -> Answers {
    let mut answers = Answers::new();
    for (index, sequence) in sequences(model, adapters, unit).into_iter().enumerate() {
        let Run { blocks, logit_rows, .. } = whole(&sequence.tokens);
        forward(model, &[Run { blocks, logit_rows, ..sequence }], &[index], &mut answers);
    }
    answers
}

/// Runs the sequences side by side in random pieces and blocks, each reusing what its parent has computed.
pub fn together(model: &mut Model, adapters: &Adapters, unit: usize, seed: u64) -> Answers {
    let (mut random, shape, sequences) =
        (StdRng::seed_from_u64(seed), model.backend.shape(), sequences(model, adapters, unit));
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
