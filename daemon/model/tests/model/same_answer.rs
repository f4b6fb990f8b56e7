//! A position's logits have the same bits however they come about.

use std::collections::BTreeSet;

use kvlodge_backend::{BlockId, Run};
use kvlodge_model::{Config, Kernels, KvDtype, Options, Quantization};

use crate::common::{BLOCK_SIZE, adapted, kernel_sets, load, log_probabilities, options, whole};
use crate::generated::REFERENCES;
use crate::sequences::{Adapters, FAMILY, each_alone, together};

const WITH_EXPERTS: &str = "granitemoehybrid-shared-without-rotation";
const GEMMA4_EXPERTS: &str = "gemma4_text-experts";
const OTHERS: [&str; 9] =
    ["gemma3", "gemma4", GEMMA4_EXPERTS, "glm4_moe", "gpt_oss", "mistral3", "mixtral", "phi3", "qwen3_moe"];

/// Llama's adapters, without the modules that Granite lacks.
fn attention_adapters() -> Adapters {
    let mut adapters = REFERENCES.adapters.clone();
    adapters.values_mut().for_each(|case| case.tensors.retain(|name, _| name.contains("self_attn")));
    adapters
}

/// The adapter of a model in [`OTHERS`], in each role that the sequences have for one.
fn family_adapters(family: &str) -> Adapters {
    let owner = if family == GEMMA4_EXPERTS { "gemma4" } else { family };
    let mut case = REFERENCES.family_adapters[owner].1.clone();
    if family == GEMMA4_EXPERTS {
        case.tensors.retain(|name, _| name.contains("layers.0."));
        case.tensors.retain(|name, _| !name.contains("per_layer"));
        case.tensors =
            case.tensors.into_iter().map(|(name, shape)| (name.replace("language_model.", ""), shape)).collect();
    }
    let with_alpha = |(name, alpha): (&str, u8)| (name.to_owned(), case.with(serde_json::json!({"lora_alpha": alpha})));
    [("plain", 3), ("stabilized", 2), ("activated", 1)].map(with_alpha).into()
}

fn with_each_dtype(kernels: Kernels) -> [Options; 2] {
    KvDtype::ALL.map(|kv_dtype| Options { kv_dtype, ..options(kernels) })
}

fn assert_same_bits(family: &str, usual: Options, unit: usize, variants: &[(usize, usize)]) {
    let (case, adapters) = match family {
        "experts" => (REFERENCES.models[WITH_EXPERTS].clone(), attention_adapters()),
        _ if OTHERS.contains(&family) => (REFERENCES.models[family].clone(), family_adapters(family)),
        _ => {
            let changes = serde_json::json!({"model_type": family, "sliding_window": 3 * unit});
            (REFERENCES.models["llama"].with(changes), REFERENCES.adapters.clone())
        }
    };
    let folder = case.as_model();
    let load = |block_size: usize, threads| {
        let blocks = (50 * unit).div_ceil(block_size) + 2 * FAMILY.len();
        load(folder.path(), &Options { blocks, block_size, threads, ..usual }).unwrap()
    };
    let expected = each_alone(&mut load(BLOCK_SIZE, 1), &adapters, unit);
    for (seed, &(block_size, threads)) in (0..).zip(variants) {
        let got = together(&mut load(block_size, threads), &adapters, unit, seed);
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
    for kernels in kernel_sets() {
        let quantized =
            [Quantization::Int8, Quantization::Int4].map(|quantization| Options { quantization, ..options(kernels) });
        for options in with_each_dtype(kernels).into_iter().chain(quantized) {
            assert_same_bits("llama", options, 103, &[(16, 2), (48, 5), (7, 1)]);
            assert_same_bits("mistral", options, 31, &[(16, 3), (1, 2)]);
            assert_same_bits("experts", options, 47, &[(16, 2), (7, 5)]);
        }
    }
}

#[test]
fn nor_in_the_other_families() {
    for family in OTHERS {
        for options in kernel_sets().flat_map(with_each_dtype) {
            assert_same_bits(family, options, 13, &[(16, 2), (7, 3)]);
        }
    }
    for family in ["gemma4", "gpt_oss"] {
        assert_same_bits(family, options(Kernels::Portable), 3, &[(7, 1)]);
    }
}

#[test]
fn nor_on_the_other_kernels() {
    for options in with_each_dtype(Kernels::Arrays) {
        assert_same_bits("llama", options, 4, &[(16, 2)]);
    }
    for options in with_each_dtype(Kernels::Portable) {
        assert_same_bits("llama", options, 4, &[(16, 1), (7, 1)]);
    }
    assert_same_bits("mistral", options(Kernels::Portable), 4, &[(1, 1)]);
    assert_same_bits("experts", options(Kernels::Portable), 4, &[(16, 1)]);
}

#[test]
fn an_exported_block_gives_the_same_bits_elsewhere() {
    assert_blocks_move("llama");
}

#[test]
fn so_does_one_with_heads_of_two_shapes() {
    assert_blocks_move("gemma4");
}

fn assert_blocks_move(family: &str) {
    let (folder, tokens) = (REFERENCES.models[family].as_model(), &REFERENCES.tokens);
    let mut seen = BTreeSet::new();
    let ways = Kernels::available().into_iter().flat_map(with_each_dtype);
    for (usual, block_size) in ways.flat_map(|usual| [(usual, 32), (usual, 7)]) {
        let load = |blocks, threads| load(folder.path(), &Options { blocks, block_size, threads, ..usual });
        let (mut here, mut there) = (load(16, 1).unwrap(), load(21, 2).unwrap());
        assert_eq!(here.numerics, there.numerics);
        assert!(seen.insert(here.numerics));

        let (kept, moved): (_, Vec<BlockId>) = (tokens.len() / block_size, (0..21).rev().collect());
        let start = kept * block_size;
        let expected = log_probabilities(&mut here, Run { blocks: (0..16).collect(), ..whole(tokens) });
        for (from, &to) in (0..).zip(&moved[..kept]) {
            let bytes = here.backend.export(from).unwrap();
            assert_eq!(
                bytes.len(),
                block_size * Config::read(folder.path()).unwrap().kv_bytes_per_token(usual.kv_dtype)
            );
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
    let families = ["llama", WITH_EXPERTS].into_iter().chain(OTHERS);
    let ways = families.flat_map(|family| kernel_sets().flat_map(with_each_dtype).map(move |usual| (usual, family)));
    for (usual, family) in ways {
        let adapters = if OTHERS.contains(&family) { family_adapters(family) } else { attention_adapters() };
        let adapter = adapters["activated"].as_adapter();
        let folder = REFERENCES.models[family].as_model();
        // Only this thread's allocations are counted, so it does all the work.
        let mut model = load(folder.path(), &Options { threads: 1, ..usual }).unwrap();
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
