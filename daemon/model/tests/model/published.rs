//! Granite's published weights against transformers in float32. They are 3.4 GB, so `.ci/models` runs these.

use std::collections::BTreeMap;
use std::fs;

use kvlodge_backend::{Run, Token};
use kvlodge_model::{Kernels, Model, Options, Quantization};
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use crate::common::{
    BLOCK_SIZE, distance, gpu_options, kernel_sets, load, load_on_gpu, log_probabilities, log_probabilities_of,
    options, whole,
};
use crate::real::{CPU_LIMIT, DIVERGENCE_LIMIT, GPU_LIMIT, INT8_DIVERGENCE_LIMIT, divergence};

/// What `published.py` wrote.
#[derive(Deserialize)]
struct Reference {
    repository: String,
    /// To `config.json`.
    changes: Value,
    tokens: Vec<Token>,
    /// For the last positions, some tokens with their log-probabilities.
    rows: Vec<Vec<(usize, f32)>>,
}

impl Reference {
    fn named(name: &str) -> Self {
        let mut all: BTreeMap<String, Self> = serde_json::from_str(include_str!("published.json")).unwrap();
        all.remove(name).unwrap()
    }

    fn folder(&self) -> TempDir {
        let (published, folder) = (kvlodge_tests::model(&self.repository), TempDir::new().unwrap());
        let config = serde_json::from_slice(&fs::read(published.join("config.json")).unwrap()).unwrap();
        let config = kvlodge_tests::merged(config, self.changes.clone());
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        std::os::unix::fs::symlink(published.join("model.safetensors"), folder.path().join("model.safetensors"))
            .unwrap();
        folder
    }

    /// A model's log-probabilities of the tokens that were kept.
    fn answer(&self, mut model: Model) -> Vec<Vec<f32>> {
        let rows = log_probabilities(&mut model, Run { logit_rows: self.rows.len(), ..whole(&self.tokens) });
        rows.iter().zip(&self.rows).map(|(row, kept)| kept.iter().map(|&(token, _)| row[token]).collect()).collect()
    }

    /// The worst log-probability's, and the divergence, in which the tokens that were left out count as one.
    fn errors(&self, got: &[Vec<f32>], way: &str) -> (f32, f32) {
        let expected: Vec<Vec<f32>> = self.rows.iter().map(|row| row.iter().map(|kept| kept.1).collect()).collect();
        let with_the_rest = |row: &Vec<f32>| {
            let total: f64 = row.iter().map(|&logprob| f64::from(logprob).exp()).sum();
            [&row[..], &[(1.0 - total).max(1e-5).ln() as f32]].concat()
        };
        let [p, q] = [&expected, got].map(|rows| rows.iter().map(with_the_rest).collect::<Vec<_>>());
        let (worst, divergence) = (distance(&expected.concat(), &got.concat()), divergence(&p, &q));
        println!("{way}: the worst log-probability is off by {worst}, and the divergence is {divergence}");
        (worst, divergence)
    }
}

/// Where a model runs.
#[derive(Clone, Copy)]
enum Way {
    Cpu(Kernels),
    Emulator,
}

impl Way {
    fn on_cpu() -> impl Iterator<Item = Self> {
        Kernels::available().into_iter().map(Self::Cpu)
    }

    /// Its name, its limit for any one log-probability, and its errors.
    fn measure(self, reference: &Reference) -> (String, f32, (f32, f32)) {
        let folder = reference.folder();
        let (name, limit, model) = match self {
            Self::Cpu(kernels) => (kernels.to_string(), CPU_LIMIT, load(folder.path(), &options(kernels))),
            Self::Emulator => {
                ("cuda".to_owned(), GPU_LIMIT, load_on_gpu(folder.path(), &gpu_options(folder.path(), 5, BLOCK_SIZE)))
            }
        };
        let errors = reference.errors(&reference.answer(model.unwrap()), &name);
        (name, limit, errors)
    }

    fn assert_within_the_limits(self, reference: &str) {
        let (name, limit, (worst, divergence)) = self.measure(&Reference::named(reference));
        assert!(worst < limit && divergence < DIVERGENCE_LIMIT, "{name}: {worst}, {divergence}");
    }

    /// No limit is set on a single log-probability here. Keys and values in bf16 tip a few close choices of expert, also
    /// in transformers, and each such choice moves its row by more than rounding does.
    fn assert_chosen_experts_diverge_little(self) {
        let (name, _, (_, divergence)) = self.measure(&Reference::named("chosen experts"));
        assert!(divergence < DIVERGENCE_LIMIT, "{name}: {divergence}");
    }
}

#[test]
#[ignore = "downloads 0.7 GB"]
fn granite_4_agrees_with_transformers() {
    Way::on_cpu().chain([Way::Emulator]).for_each(|way| way.assert_within_the_limits("dense"));
}

#[test]
#[ignore = "downloads 2.7 GB"]
fn granites_experts_agree_with_transformers_when_every_row_takes_all() {
    Way::on_cpu().for_each(|way| way.assert_within_the_limits("all experts"));
}

#[test]
#[ignore = "downloads 2.7 GB"]
fn granites_chosen_experts_keep_the_divergence_from_transformers_within_its_limit() {
    Way::on_cpu().for_each(Way::assert_chosen_experts_diverge_little);
}

#[test]
#[ignore = "downloads 2.7 GB, needs KVLODGE_GPU_EMULATOR_GIB=8, and takes minutes"]
fn emulated_experts_agree_with_transformers_when_every_row_takes_all() {
    Way::Emulator.assert_within_the_limits("all experts");
}

#[test]
#[ignore = "downloads 2.7 GB, needs KVLODGE_GPU_EMULATOR_GIB=8, and takes minutes"]
fn emulated_chosen_experts_keep_the_divergence_from_transformers_within_its_limit() {
    Way::Emulator.assert_chosen_experts_diverge_little();
}

/// Gives the cold answer, once its end has had the same bits on its own blocks, and all of it beside another prompt.
fn cold_warm_and_batched(mut model: Model, tokens: &[Token]) -> Vec<Vec<f32>> {
    let (cold, blocks) = (log_probabilities(&mut model, whole(tokens)), whole(tokens).blocks);
    for start in tokens.len() - 3..tokens.len() {
        let warm =
            log_probabilities(&mut model, Run { start, blocks: blocks.clone(), ..whole(&tokens[start..=start]) });
        assert!(warm[0] == cold[start], "position {start} differs when it is warm");
    }
    let other = Run { blocks: (20..30).collect(), logit_rows: 0, ..whole(&tokens[9..40]) };
    let again = Run { blocks: (10..20).rev().collect(), ..whole(tokens) };
    assert!(log_probabilities_of(&mut model, &[other, again]) == cold, "it differs in a batch");
    cold
}

#[test]
#[ignore = "downloads 3.4 GB"]
fn granite_has_the_same_bits_cold_warm_and_batched_and_int8_stays_close() {
    for reference in ["dense", "chosen experts"].map(Reference::named) {
        let folder = reference.folder();
        for kernels in kernel_sets() {
            let [bf16, int8] = [Quantization::None, Quantization::Int8].map(|quantization| {
                let model = load(folder.path(), &Options { quantization, ..options(kernels) }).unwrap();
                cold_warm_and_batched(model, &reference.tokens)
            });
            let divergence = divergence(&bf16, &int8);
            println!("{} on {kernels}: int8 diverges by {divergence}", reference.repository);
            assert!(divergence > 0.0 && divergence < INT8_DIVERGENCE_LIMIT);
        }
    }
}
