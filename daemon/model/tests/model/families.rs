//! Every family and kind of adapter against transformers and PEFT.

use std::path::Path;

use kvlodge_backend::{Embedded, Run};
use kvlodge_model::{Config, GpuOptions, Kernels, KvDtype, Model, Options, Quantization};

use crate::common::{
    BLOCK_SIZE, adapted, distance, gpu_options, kernel_sets, load, load_on_gpu, log_probabilities, options, whole,
    with_states,
};
use crate::generated::{Case, REFERENCES, seeded};

#[derive(Clone, Copy, Debug)]
enum Way {
    Cpu(Options),
    Gpu { fuses: bool },
}

impl Way {
    fn all() -> impl Iterator<Item = Self> {
        let int8 = kernel_sets().map(|kernels| Options { quantization: Quantization::Int8, ..options(kernels) });
        let plain = Kernels::available().into_iter().chain([Kernels::Arrays]).map(options);
        let int8_kv = plain.clone().map(|options| Options { kv_dtype: KvDtype::Int8, ..options });
        let on_cpu = plain.chain(int8).chain(int8_kv);
        on_cpu.map(Self::Cpu).chain([true, false].map(|fuses| Self::Gpu { fuses })).filter(Self::is_wanted)
    }

    /// `KVLODGE_KERNELS` leaves only its set, for an emulated processor on which the others take too long.
    fn is_wanted(&self) -> bool {
        let is_chosen = matches!(self, Self::Cpu(options) if options.kernels == Kernels::chosen().unwrap());
        is_chosen || std::env::var_os("KVLODGE_KERNELS").is_none()
    }

    fn load(self, folder: &Path) -> Model {
        match self {
            Self::Cpu(options) => load(folder, &options).unwrap(),
            Self::Gpu { fuses } => {
                load_on_gpu(folder, &GpuOptions { fuses, ..gpu_options(folder, 32, BLOCK_SIZE) }).unwrap()
            }
        }
    }
}

#[track_caller]
fn assert_agrees(model: &mut Model, way: Way, run: Run, name: &str, case: &Case) {
    let tolerance = match way {
        // A byte's steps are about four times as coarse as bf16's.
        Way::Cpu(Options { quantization: Quantization::Int8, .. }) => 4.0 * case.bf16_error,
        Way::Cpu(Options { kv_dtype: KvDtype::Int8, .. }) => case.bf16_error,
        Way::Gpu { .. } => case.bf16_error,
        // These round only keys and values.
        Way::Cpu(_) => 0.015,
    };
    let run = with_states(model, run);
    let rows = log_probabilities(model, run);
    let chosen = |&position: &usize| rows[position][REFERENCES.tokens[position + 1] as usize];
    let error = distance(&REFERENCES.positions.iter().map(chosen).collect::<Vec<_>>(), &case.expected);
    assert!(error < tolerance, "{name} is off by {error}, more than {tolerance}, with {way:?}");
}

#[test]
fn models_agree_with_transformers() {
    for (name, case) in &REFERENCES.models {
        let folder = case.as_model();
        let hidden = Config::read(folder.path()).unwrap().hidden_size();
        let image = case.image.map(|[start, rows]| Embedded { start, rows: seeded("image", rows * hidden).into() });
        let run = Run { embedded: image.into_iter().collect(), ..whole(&REFERENCES.tokens) };
        for way in Way::all() {
            assert_agrees(&mut way.load(folder.path()), way, run.clone(), name, case);
        }
    }
}

#[test]
fn adapters_agree_with_peft() {
    let [base, granite] = ["llama", "granitemoehybrid"].map(|name| REFERENCES.models[name].as_model());
    for way in Way::all() {
        let mut model = way.load(base.path());
        for (name, case) in &REFERENCES.adapters {
            let run = adapted(whole(&REFERENCES.tokens), model.adapters.load(case.as_adapter().path()).unwrap());
            assert_agrees(&mut model, way, run, name, case);
        }
        let (mut model, case) = (way.load(granite.path()), &REFERENCES.granite_adapter);
        let run = adapted(whole(&REFERENCES.tokens), model.adapters.load(case.as_adapter().path()).unwrap());
        assert_agrees(&mut model, way, run, "granite", case);
    }
}

#[test]
fn adapters_agree_with_peft_on_every_family() {
    for (name, (changes, case)) in &REFERENCES.family_adapters {
        let (base, adapter) = (REFERENCES.models[name].with(changes.clone()).as_model(), case.as_adapter());
        for way in Way::all() {
            let mut model = way.load(base.path());
            let run = adapted(whole(&REFERENCES.tokens), model.adapters.load(adapter.path()).unwrap());
            assert_agrees(&mut model, way, run, name, case);
        }
    }
}

#[test]
fn long_rope_takes_its_factors_from_the_context() {
    let (folder, usual) = (REFERENCES.short_context.as_model(), options(Kernels::available()[0]));
    let config = Config::read(folder.path()).unwrap();
    let [short, long] = [(128, &REFERENCES.short_context), (129, &REFERENCES.models["phi3"])].map(|(context, case)| {
        let mut model = kvlodge_model::load(folder.path(), &config.for_context(context), &usual).unwrap();
        assert_agrees(&mut model, Way::Cpu(usual), whole(&REFERENCES.tokens), "phi3", case);
        model
    });
    assert!(short.digest != long.digest && short.numerics != long.numerics);
}

#[test]
fn full_size_models_have_the_sizes_that_transformers_gives() {
    for (name, (config, expected)) in &REFERENCES.full_size {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let read = Config::read(folder.path()).unwrap();
        let got = [read.max_context() as u64, read.kv_bytes_per_token(KvDtype::Bf16) as u64, read.parameters()];
        assert_eq!(&got, expected, "{name}");
    }
}

#[test]
fn the_selftest_passes_on_every_kernel_set() {
    let checks: Vec<_> = kvlodge_model::cpu_checks(Kernels::available(), 2).unwrap().map(Result::unwrap).collect();
    assert_eq!(checks.len(), 12 * Kernels::available().len() - 10);
    assert!(checks.iter().all(|check| check.passed()), "{checks:#?}");
}
