//! Every family and kind of adapter against transformers and PEFT.

use kvlodge_backend::{Embedded, Run};
use kvlodge_model::{Kernels, Model, Options, Quantization};

use crate::common::{adapted, distance, load, log_probabilities, options, tuned_kernels, whole};
use crate::generated::{Case, REFERENCES, seeded};

fn ways() -> impl Iterator<Item = Options> {
    let int8 = tuned_kernels().map(|kernels| Options { quantization: Quantization::Int8, ..options(kernels) });
    Kernels::available().into_iter().chain([Kernels::Arrays]).map(options).chain(int8)
}

#[track_caller]
fn assert_agrees(model: &mut Model, options: &Options, run: Run, name: &str, case: &Case) {
    let tolerance = match (options.quantization, options.kernels) {
        // A byte's steps are about four times as coarse as bf16's.
        (Quantization::Int8, _) => 4.0 * case.bf16_error,
        (_, Kernels::Avx512Bf16 | Kernels::Arrays) => case.bf16_error,
        // These round only keys and values.
        _ => 0.015,
    };
    let rows = log_probabilities(model, run);
    let chosen = |&position: &usize| rows[position][REFERENCES.tokens[position + 1] as usize];
    let error = distance(&REFERENCES.positions.iter().map(chosen).collect::<Vec<_>>(), &case.expected);
    assert!(error < tolerance, "{name} is off by {error}, more than {tolerance}, with {options:?}");
}

#[test]
fn models_agree_with_transformers() {
    for (name, case) in &REFERENCES.models {
        let folder = case.as_model();
        let hidden = kvlodge_model::Config::read(folder.path()).unwrap().hidden_size();
        let image = case.image.map(|[start, rows]| Embedded { start, rows: seeded("image", rows * hidden).into() });
        let run = Run { embedded: image.into_iter().collect(), ..whole(&REFERENCES.tokens) };
        for options in ways() {
            assert_agrees(&mut load(folder.path(), &options).unwrap(), &options, run.clone(), name, case);
        }
    }
}

#[test]
fn adapters_agree_with_peft() {
    let base = REFERENCES.models["llama"].as_model();
    for options in ways() {
        let mut model = load(base.path(), &options).unwrap();
        for (name, case) in &REFERENCES.adapters {
            let run = adapted(whole(&REFERENCES.tokens), model.adapters.load(case.as_adapter().path()).unwrap());
            assert_agrees(&mut model, &options, run, name, case);
        }
    }
}

#[test]
fn the_selftest_passes_on_every_kernel_set() {
    let checks = kvlodge_model::selftest(2).unwrap();
    assert_eq!(checks.len(), 2 * Kernels::available().len() - 1);
    assert!(checks.iter().all(|check| check.passed()), "{checks:#?}");
}
