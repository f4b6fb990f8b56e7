//! The CPU draws many rows' tokens at once.

use std::collections::BTreeMap;

use kvlodge_backend::{Chooser, Draw, Pick, Picked, Run, Sampler, Token};
use kvlodge_model::Options;

use crate::common::{kernel_sets, load, options, whole};
use crate::generated::REFERENCES;

/// Each pick depends on the last token that its run drew, as a grammar's mask does.
#[derive(Default, Debug, PartialEq)]
struct Chain {
    last_drawn: BTreeMap<usize, Token>,
    /// By run, in the order of their coming.
    results: BTreeMap<usize, Vec<(usize, Option<Picked>)>>,
}

impl Chain {
    /// As in a prompt that is scored.
    fn is_given(run: usize, position: usize) -> bool {
        position < 9 * run
    }
}

impl Chooser for Chain {
    fn pick(&mut self, run: usize, position: usize) -> Option<Pick> {
        let last = self.last_drawn.get(&run).copied().unwrap_or_default();
        let uniform = (last + position as u32).wrapping_mul(0x9e37_79b9);
        let draw = Draw { temperature: 2.0, top_p: [1.0, 0.8][run % 2], uniform, ..Draw::default() };
        let pick = Pick { given: Self::is_given(run, position).then_some(7), top: Some(2), draw };
        (position % 5 != 3).then_some(pick)
    }

    fn take(&mut self, run: usize, position: usize, picked: Option<Picked>) {
        if !Self::is_given(run, position) {
            self.last_drawn.insert(run, picked.as_ref().unwrap().token);
        }
        self.results.entry(run).or_default().push((position, picked));
    }
}

#[test]
fn rows_on_many_threads_give_what_one_after_another_gives() {
    let folder = REFERENCES.models["granitemoehybrid"].as_model();
    let run = |(index, len): (u32, usize)| Run {
        blocks: (5 * index..5 * index + 5).collect(),
        ..whole(&REFERENCES.tokens[index as usize..][..len])
    };
    let runs: Vec<_> = (0..).zip([3, 1, 30, 61, 1, 2]).map(run).collect();
    for kernels in kernel_sets() {
        let load = |threads| load(folder.path(), &Options { threads, ..options(kernels) }).unwrap().backend;
        let mut expected = Chain::default();
        let mut in_turn = |run, position, logits: &[f32]| {
            if let Some(pick) = expected.pick(run, position) {
                expected.take(run, position, Sampler::default().pick(logits, &pick));
            }
        };
        load(1).forward(&runs, &mut in_turn).unwrap();
        assert_eq!(expected.results.values().map(Vec::len).sum::<usize>(), 80);
        for threads in [1, 5] {
            let mut got = Chain::default();
            load(threads).submit(&runs, &mut got, &mut Sampler::default()).unwrap();
            assert_eq!(got, expected);
        }
    }
}
