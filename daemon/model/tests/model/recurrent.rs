//! The families with a recurrent state give the same bits however a sequence comes about.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;

use kvlodge_backend::{BlockId, Run, RunStates, Snapshot, Token};
use kvlodge_model::{Config, Kernels, KvDtype, Model, Options, Quantization};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::common::{adapted, kernel_sets, load, options, whole, with_states};
use crate::files::assert_names;
use crate::generated::REFERENCES;

const FAMILIES: [&str; 7] =
    ["qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "lfm2_moe", "granitemoehybrid-mamba", "nemotron_h"];
/// More than one pass of the CPU's, which ends after 512 rows.
const LONG: usize = 530;
const SHORT: usize = 21;

/// By position.
type Logits = BTreeMap<usize, Vec<u32>>;

/// A model whose blocks are handed out in a scattered order, and hold no numbers at first.
struct Host {
    model: Model,
    free: Vec<BlockId>,
}

/// The blocks of one sequence.
#[derive(Clone)]
struct Sequence {
    tokens: Vec<Token>,
    blocks: Vec<BlockId>,
    state: Vec<BlockId>,
}

impl Host {
    fn new(family: &str, options: Options) -> Self {
        let mut model = load(REFERENCES.models[family].as_model().path(), &options).unwrap();
        let mut free: Vec<BlockId> = (0..options.blocks as BlockId).collect();
        let poison = vec![0xff; model.backend.export(0).unwrap().len()];
        for &block in &free {
            model.backend.import(block, &poison).unwrap();
        }
        free.shuffle(&mut StdRng::seed_from_u64(options.threads as u64));
        Self { model, free }
    }

    fn take(&mut self, count: usize) -> Vec<BlockId> {
        self.free.split_off(self.free.len() - count)
    }

    fn state(&mut self) -> Vec<BlockId> {
        self.take(self.model.backend.states().state_blocks)
    }

    fn sequence(&mut self, tokens: &[Token]) -> Sequence {
        let blocks = self.take(tokens.len().div_ceil(self.model.backend.shape().block_size));
        Sequence { tokens: tokens.to_vec(), blocks, state: self.state() }
    }

    fn forward(&mut self, runs: &[Run]) -> Vec<Logits> {
        let mut all = vec![Logits::new(); runs.len()];
        let mut keep = |run: usize, position, logits: &[f32]| {
            assert!(logits.iter().all(|logit| logit.is_finite()));
            all[run].insert(position, logits.iter().map(|logit| logit.to_bits()).collect());
        };
        self.model.backend.forward(runs, &mut keep).unwrap();
        all
    }

    /// In one run, with a snapshot at each of these positions.
    fn cold(&mut self, sequence: &Sequence, positions: &[usize]) -> (Logits, Vec<Snapshot>) {
        let mut run = sequence.run(0..sequence.tokens.len());
        run.states.snapshots = positions.iter().map(|&position| Snapshot { position, blocks: self.state() }).collect();
        let snapshots = run.states.snapshots.clone();
        (self.forward(&[run]).remove(0), snapshots)
    }

    fn export(&self, blocks: &[BlockId]) -> Vec<Vec<u8>> {
        self.model.backend.export_all(blocks).unwrap()
    }
}

impl Sequence {
    fn run(&self, positions: Range<usize>) -> Run {
        let states = RunStates { state: self.state.clone(), ..RunStates::default() };
        let run = whole(&self.tokens[positions.clone()]);
        Run { start: positions.start, blocks: self.blocks.clone(), states, ..run }
    }
}

fn tokens(seed: u64, len: usize) -> Vec<Token> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(0..100)).collect()
}

/// Each family on each kind of kernel, with the length of a sequence that is quick there.
fn cases() -> impl Iterator<Item = (&'static str, Options, usize)> {
    let usual = |kernels| Options { blocks: 1200, ..options(kernels) };
    let int8 = move |kernels| Options {
        quantization: Quantization::Int8,
        kv_dtype: KvDtype::Int8,
        block_size: 7,
        ..usual(kernels)
    };
    let fast = kernel_sets().flat_map(move |kernels| [(usual(kernels), LONG), (int8(kernels), 3 * SHORT)]);
    let ways = fast.chain([(usual(Kernels::Portable), SHORT)]);
    ways.flat_map(|(options, len)| FAMILIES.map(|family| (family, options, len)))
}

#[track_caller]
fn assert_same(got: &Logits, expected: &Logits, family: &str, options: Options) {
    for (position, bits) in got {
        assert!(*bits == expected[position], "position {position} of {family} differs with {options:?}");
    }
}

#[test]
fn cuts_batches_and_threads_change_no_bit() {
    for (family, options, len) in cases() {
        let all_tokens = [tokens(0, len), tokens(1, len / 2), tokens(2, len / 3)];
        let mut alone = Host::new(family, Options { threads: 1, ..options });
        let expected = all_tokens.each_ref().map(|tokens| {
            let sequence = alone.sequence(tokens);
            alone.cold(&sequence, &[]).0
        });

        let (mut host, mut random) = (Host::new(family, Options { threads: 3, ..options }), StdRng::seed_from_u64(3));
        let sequences = all_tokens.each_ref().map(|tokens| host.sequence(tokens));
        let (mut done, mut compared) = ([0; 3], 0);
        while done != all_tokens.each_ref().map(Vec::len) {
            let longest = [1, 2, 5, len / 3][random.random_range(0..4usize)];
            let mut runs = Vec::new();
            for (sequence, done) in sequences.iter().zip(&mut done) {
                let end = sequence.tokens.len().min(*done + random.random_range(0..=longest));
                runs.push(Run { logit_rows: random.random_range(0..=end - *done), ..sequence.run(*done..end) });
                *done = end;
            }
            for (got, expected) in host.forward(&runs).iter().zip(&expected) {
                assert_same(got, expected, family, options);
                compared += got.len();
            }
        }
        assert!(compared > len / 3);
    }
}

#[test]
fn every_snapshot_resumes_with_the_same_bits_here_and_after_export_and_import() {
    for (family, options, len) in cases() {
        let mut positions = vec![1, 2, 3, 16, 17, 511, 512, 513, len - 1];
        positions.retain(|&position| position < len);
        let (mut here, mut there) = (Host::new(family, options), Host::new(family, Options { threads: 1, ..options }));
        let sequence = here.sequence(&tokens(0, len));
        let (expected, snapshots) = here.cold(&sequence, &positions);
        let exported = here.export(&sequence.blocks);
        let (copy, moved) = (here.sequence(&sequence.tokens), there.sequence(&sequence.tokens));

        for Snapshot { position, blocks } in snapshots {
            for (&from, &to) in sequence.blocks.iter().chain(&blocks).zip(copy.blocks.iter().chain(&copy.state)) {
                here.model.backend.copy(from, to, options.block_size).unwrap();
            }
            let state = here.export(&blocks);
            for (bytes, &to) in exported.iter().chain(&state).zip(moved.blocks.iter().chain(&moved.state)) {
                there.model.backend.import(to, bytes).unwrap();
            }
            for (host, sequence) in [(&mut here, &copy), (&mut there, &moved)] {
                let got = host.forward(&[sequence.run(position..len.min(position + 5))]).remove(0);
                assert!(got.contains_key(&position));
                assert_same(&got, &expected, family, options);
            }
        }
    }
}

#[test]
fn a_snapshot_at_the_end_of_a_run_that_wants_no_logits_is_written() {
    for (family, options, _) in cases() {
        let mut host = Host::new(family, options);
        let sequence = host.sequence(&tokens(0, SHORT));
        let (expected, _) = host.cold(&sequence, &[]);
        let (mut run, blocks) = (Run { logit_rows: 0, ..sequence.run(0..SHORT - 1) }, host.state());
        run.states.snapshots.push(Snapshot { position: SHORT - 1, blocks: blocks.clone() });
        host.forward(&[run]);
        let got = host.forward(&[Sequence { state: blocks, ..sequence }.run(SHORT - 1..SHORT)]).remove(0);
        assert_eq!(got[&(SHORT - 1)], expected[&(SHORT - 1)], "{family}");
    }
}

#[test]
fn a_step_with_states_allocates_nothing() {
    for family in ["qwen3_next", "lfm2", "nemotron_h"] {
        for kernels in kernel_sets() {
            let mut host = Host::new(family, Options { threads: 1, blocks: 64, ..options(kernels) });
            let adapter = host.model.adapters.load(REFERENCES.family_adapters[family].1.as_adapter().path()).unwrap();
            let mut run = adapted(host.sequence(&REFERENCES.tokens).run(0..SHORT), adapter);
            run.states.snapshots.push(Snapshot { position: 7, blocks: host.state() });
            let (runs, mut rows) = ([run], 0);
            let counted =
                allocation_counter::measure(|| host.model.backend.forward(&runs, &mut |_, _, _| rows += 1).unwrap());
            assert_eq!((counted.count_total, rows), (0, SHORT));
        }
    }
}

#[test]
fn an_unsupported_setting_is_named() {
    const QWEN: &str = "qwen3_5_text-by-interval";
    const GRANITE: &str = "granitemoehybrid-mamba";
    for (family, key, value) in [
        (QWEN, "attn_output_gate", json!(false)),
        (QWEN, "output_gate_type", json!("sigmoid")),
        (QWEN, "linear_num_key_heads", json!(3)),
        (QWEN, "linear_key_head_dim", json!(1 << 20)),
        (QWEN, "linear_conv_kernel_dim", json!(1)),
        (QWEN, "layer_types", json!(["linear_attention", "sliding_attention", "full_attention"])),
        (QWEN, "layer_types", json!(vec!["linear_attention"; 3])),
        ("lfm2", "conv_L_cache", json!(1000)),
        ("lfm2", "block_ffn_dim_multiplier", json!(-1)),
        ("lfm2_moe", "layer_types", json!(null)),
        (GRANITE, "mamba_d_head", json!(7)),
        (GRANITE, "time_step_limit", json!([0.0, 0.1])),
        ("nemotron_h", "hybrid_override_pattern", json!("M*X")),
        ("nemotron_h", "mlp_hidden_act", json!("silu")),
        ("nemotron_h", "moe_latent_size", json!(16)),
        ("nemotron_h", "n_group", json!(5)),
    ] {
        let folder = REFERENCES.models[family].with(json!({key: value})).as_model();
        assert_names(Config::read(folder.path()), &["config.json", &format!("`{key}")]);
    }
}

fn last_logits(folder: &std::path::Path) -> Logits {
    let model = load(folder, &options(Kernels::available()[0])).unwrap();
    let run = with_states(&model, Run { logit_rows: 1, ..whole(&REFERENCES.tokens[..SHORT]) });
    Host { model, free: Vec::new() }.forward(&[run]).remove(0)
}

#[test]
fn a_limit_of_infinity_is_read_as_python_writes_it() {
    let changes = json!({"time_step_limit": [0.0, "?"], "architectures": ["\"\\", "Infinity\"ForCausalLM"]});
    let case = REFERENCES.models["nemotron_h"].with(changes);
    let folder = case.as_model();
    let expected = last_logits(REFERENCES.models["nemotron_h"].as_model().path());
    for infinity in ["Infinity", r#"{"__float__": "Infinity"}"#] {
        fs::write(folder.path().join("config.json"), case.config.to_string().replace("\"?\"", infinity)).unwrap();
        assert_eq!(last_logits(folder.path()), expected);
    }
}

#[test]
fn qwen3_5_needs_no_tower_and_ignores_its_layers_for_drafts() {
    let mut case = REFERENCES.models["qwen3_5"].clone();
    let expected = last_logits(case.as_model().path());
    case.tensors.retain(|name, _| !name.starts_with("model.visual."));
    case.tensors.insert("mtp.layers.0.self_attn.q_proj.weight".into(), vec![2, 2]);
    assert_eq!(last_logits(case.as_model().path()), expected);
    case.config = case.config["text_config"].take();
    assert_eq!(last_logits(case.as_model().path()), expected);
}

#[test]
fn the_small_hybrid_model_of_other_tests_has_a_state_of_four_blocks() {
    let folder = tempfile::tempdir().unwrap();
    kvlodge_tests::write_small_hybrid_model(folder.path());
    let model = load(folder.path(), &options(Kernels::available()[0])).unwrap();
    assert_eq!(model.backend.states().state_blocks, 4);
}
