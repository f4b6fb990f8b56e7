//! Folders as people save them, and what is wrong with broken ones.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use candle_core::{DType, Tensor};
use kvlodge_model::{ADAPTER_FILES, Config, Kernels, KvDtype, Model, Options, SamplingDefaults};
use serde_json::{Value, json};

use crate::common::{distance, load, log_probabilities, options, whole};
use crate::generated::{Case, REFERENCES};

fn llama() -> &'static Case {
    &REFERENCES.models["llama"]
}

fn usual() -> Options {
    options(Kernels::available()[0])
}

fn loaded(folder: &Path) -> Model {
    load(folder, &usual()).unwrap()
}

fn answer(folder: &Path) -> Vec<Vec<f32>> {
    log_probabilities(&mut loaded(folder), whole(&REFERENCES.tokens[..5]))
}

#[track_caller]
pub fn assert_names<T>(result: Result<T, kvlodge_model::Error>, words: &[&str]) {
    let message = result.err().unwrap_or_else(|| panic!("nothing was refused for {words:?}")).to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} does not name {words:?}");
}

fn save(tensors: &HashMap<String, Tensor>, path: &Path) {
    candle_core::safetensors::save(tensors, path).unwrap();
}

#[test]
fn each_type_of_number_gives_the_same_answer() {
    let folder = llama().as_model();
    let expected = answer(folder.path());
    for kind in [DType::BF16, DType::F16] {
        let tensors = llama().values().into_iter().map(|(name, tensor)| (name, tensor.to_dtype(kind).unwrap()));
        save(&tensors.collect(), &folder.path().join("model.safetensors"));
        assert_eq!(answer(folder.path()), expected);
    }
}

#[test]
fn shards_give_the_same_answer_and_digest() {
    let folder = llama().as_model();
    let (folder, mut map) = (folder.path(), BTreeMap::new());
    let expected = (answer(folder), loaded(folder).digest);
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    let (first, second): (HashMap<_, _>, _) = llama().values().into_iter().partition(|(name, _)| name.contains("mlp"));
    for (file, tensors) in [("model-00001-of-00002.safetensors", first), ("model-00002-of-00002.safetensors", second)] {
        map.extend(tensors.keys().map(|name| (name.clone(), file)));
        save(&tensors, &folder.join(file));
    }
    fs::write(folder.join("model.safetensors.index.json"), json!({"weight_map": map}).to_string()).unwrap();
    assert_eq!((answer(folder), loaded(folder).digest), expected);

    fs::remove_file(folder.join("model-00002-of-00002.safetensors")).unwrap();
    assert_names(load(folder, &usual()), &["model-00002-of-00002.safetensors"]);
}

#[test]
fn a_config_from_a_windows_editor_gives_the_same_answer_and_digest() {
    let folder = llama().as_model();
    let folder = folder.path();
    let expected = (answer(folder), loaded(folder).digest);
    let text = format!("\u{feff}{:#}\n", llama().config).replace('\n', "\r\n");
    for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        fs::write(folder.join("config.json"), bytes).unwrap();
        assert_eq!((answer(folder), loaded(folder).digest), expected);
    }
}

#[test]
fn the_digest_follows_weights_and_settings() {
    let folder = llama().as_model();
    let original = loaded(folder.path()).digest;
    assert_ne!(loaded(llama().with(json!({"rope_theta": 7})).as_model().path()).digest, original);
    let mut tensors = llama().values();
    tensors.insert("model.norm.weight".into(), tensors["model.norm.weight"].neg().unwrap());
    save(&tensors, &folder.path().join("model.safetensors"));
    assert_ne!(loaded(folder.path()).digest, original);
}

#[test]
fn a_tied_head_is_read_as_transformers_reads_it() {
    const EMBEDDING: &str = "model.embed_tokens.weight";
    const HEAD: &str = "lm_head.weight";
    let answer_with = |is_tied: bool, tables: &[(&str, &str)]| {
        let (folder, values) = (llama().with(json!({"tie_word_embeddings": is_tied})).as_model(), llama().values());
        let mut tensors = values.clone();
        tensors.retain(|name, _| name != EMBEDDING && name != HEAD);
        tensors.extend(tables.iter().map(|&(name, from)| (name.to_owned(), values[from].clone())));
        save(&tensors, &folder.path().join("model.safetensors"));
        answer(folder.path())
    };
    let (two_matrices, one_twice) =
        ([(EMBEDDING, EMBEDDING), (HEAD, HEAD)], [(EMBEDDING, EMBEDDING), (HEAD, EMBEDDING)]);
    let (separate, tied) = (answer_with(false, &two_matrices), answer_with(false, &one_twice));
    assert_ne!(separate, tied);
    assert_eq!(answer_with(true, &two_matrices), separate);
    for tables in [&one_twice[..], &one_twice[..1], &one_twice[1..]] {
        assert_eq!(answer_with(true, tables), tied);
    }
}

#[test]
fn keys_that_are_left_out_have_the_defaults_of_transformers() {
    // The context, the vocabulary, the bytes of a token, and the matrices' values, which transformers counted.
    for (config, expected) in [
        (json!({"model_type": "llama"}), (2048, 32_000, 524_288, 6_738_149_376)),
        (json!({"model_type": "idefics3"}), (2048, 32_000, 524_288, 6_738_149_376)),
        (
            json!({"model_type": "idefics3", "text_config": {"num_hidden_layers": 1}}),
            (2048, 32_000, 16_384, 464_519_168),
        ),
        (json!({"model_type": "mistral"}), (131_072, 32_000, 131_072, 7_241_465_856)),
        (json!({"model_type": "qwen2", "num_key_value_heads": null}), (32_768, 151_936, 524_288, 12_049_186_816)),
        (json!({"model_type": "qwen2", "num_attention_heads": 64}), (32_768, 151_936, 262_144, 11_512_315_904)),
        (json!({"model_type": "qwen3"}), (32_768, 151_936, 524_288, 12_049_186_816)),
        (json!({"model_type": "granitemoe"}), (2048, 32_000, 524_288, 37_038_850_048)),
    ] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let read = Config::read(folder.path()).unwrap();
        let got = (read.max_context(), read.vocabulary(), read.kv_bytes_per_token(KvDtype::Bf16), read.parameters());
        assert_eq!(got, expected, "{config}");
    }
}

#[test]
fn only_the_needed_files_are_chosen() {
    let chosen =
        |listing: &str| kvlodge_model::model_files(&listing.split(' ').map(String::from).collect::<Vec<_>>()).join(" ");
    assert_eq!(chosen("config.json model.safetensors onnx/model.safetensors a.bin"), "config.json model.safetensors");
    assert_eq!(
        chosen("consolidated.safetensors model-1-of-1.safetensors model.safetensors.index.json"),
        "model-1-of-1.safetensors model.safetensors.index.json"
    );
}

#[test]
fn generation_settings_are_read() {
    let folder = llama().with(json!({"eos_token_id": 2})).as_model();
    let with = |settings: Value| {
        fs::write(folder.path().join("generation_config.json"), settings.to_string()).unwrap();
        Config::read(folder.path())
    };
    assert_eq!(Config::read(folder.path()).unwrap().end_tokens(), [2]);
    let config = with(json!({"eos_token_id": [5, 7], "temperature": 0.6, "top_k": 20, "top_p": null})).unwrap();
    assert_eq!(config.end_tokens(), [5, 7]);
    assert_eq!(config.sampling(), &SamplingDefaults { temperature: Some(0.6), top_k: Some(20), ..Default::default() });
    assert_names(with(json!({"num_beams": 4})), &["generation_config.json", "num_beams"]);
    assert_names(with(json!({"top_p": 2})), &["top_p", "out of range"]);
}

#[test]
fn an_unsupported_setting_is_named() {
    for (change, word) in [
        (json!({"model_type": "gemma2"}), "gemma2"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForSequenceClassification"),
        (json!({"quantization_config": {"quant_method": "bitsandbytes"}}), "bitsandbytes"),
        (json!({"hidden_act": "gelu"}), "hidden_act"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 4}}), "dynamic"),
        (json!({"per_layer_config": {"1": {"head_dim": 4}}}), "per_layer_config"),
        (json!({"is_causal": false}), "is_causal"),
        (json!({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}), "rope_parameters.rope_type"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        (json!({"model_type": "granitemoehybrid", "mamba_n_heads": 4}), "no layer of attention"),
        (json!({"model_type": "granitemoehybrid", "layer_types": ["attention", "conv"]}), "conv"),
        (json!({"model_type": "granitemoe", "num_experts_per_tok": 9}), "num_experts_per_tok"),
        (json!({"num_hidden_layers": 1 << 24}), "num_hidden_layers"),
        (json!({"hidden_size": 0}), "hidden_size"),
        (json!({"vocab_size": "many"}), "vocab_size"),
    ] {
        assert_names(load(llama().with(change).as_model().path(), &usual()), &["config.json", word]);
    }
}

#[test]
fn an_unsupported_setting_of_a_family_is_named() {
    const GEMMA4: &str = "gemma4_text-experts";
    for (family, key, value) in [
        ("gemma3", "text_config", json!(null)),
        ("gemma3_text", "attn_logit_softcapping", json!(50)),
        ("gemma3_text", "use_bidirectional_attention", json!(true)),
        ("gemma3_text", "hidden_activation", json!("silu")),
        ("gemma3_text", "rope_parameters", json!({"rope_theta": 7})),
        ("gemma3_text", "rope_scaling", json!({"type": "linear", "factor": 8})),
        (GEMMA4, "use_bidirectional_attention", json!("all")),
        (GEMMA4, "num_kv_shared_layers", json!(1)),
        (GEMMA4, "num_kv_shared_layers", json!(99)),
        (GEMMA4, "num_global_key_value_heads", json!(3)),
        (GEMMA4, "global_head_dim", json!(7)),
        (GEMMA4, "top_k_experts", json!(6)),
        (GEMMA4, "per_layer_config", json!({"1": {"intermediate_size": 8}})),
        (GEMMA4, "per_layer_config", json!({"2": {"head_dim": 8}})),
        (GEMMA4, "layer_types", json!(["linear_attention", "full_attention"])),
        ("glm4_moe", "n_group", json!(5)),
        ("glm4_moe", "partial_rotary_factor", json!(0.2)),
        ("glm4_moe", "partial_rotary_factor", json!(2)),
        ("mistral3", "text_config", json!({"model_type": "mistral4"})),
        ("mixtral", "num_experts_per_tok", json!(6)),
        ("phi3", "rope_scaling", json!({"type": "longrope", "short_factor": [1], "long_factor": [1]})),
        ("qwen3_moe", "decoder_sparse_step", json!(0)),
    ] {
        let folder = REFERENCES.models[family].with(json!({key: value})).as_model();
        assert_names(Config::read(folder.path()), &["config.json", &format!("`{key}")]);
    }
}

#[test]
fn a_tower_that_is_not_served_is_not_read() {
    for family in ["gemma3", "mistral3"] {
        let mut case = REFERENCES.models[family].clone();
        let (expected, all) = (answer(case.as_model().path()), case.tensors.len());
        case.tensors.retain(|name, _| name.contains("language_model"));
        assert!(case.tensors.len() < all);
        assert_eq!(answer(case.as_model().path()), expected);
    }
}

#[test]
fn an_adapter_may_have_older_names_and_matrices_for_a_tower() {
    let adapters = loaded(REFERENCES.models["gemma3"].as_model().path()).adapters;
    let case = &REFERENCES.family_adapters["gemma3"].1;
    let folder = case.as_adapter();
    let expected = adapters.load(folder.path()).unwrap().digest;

    let older =
        |(name, tensor): (String, Tensor)| (name.replace("model.language_model", "language_model.model"), tensor);
    let mut tensors: HashMap<_, _> = case.values().into_iter().map(older).collect();
    let any = tensors.values().next().unwrap().clone();
    tensors.insert("base_model.model.vision_tower.encoder.layers.0.self_attn.q_proj.lora_A.weight".into(), any);
    save(&tensors, &folder.path().join(ADAPTER_FILES[1]));
    assert_eq!(adapters.load(folder.path()).unwrap().digest, expected);
}

#[test]
fn yarn_lengthens_a_context_that_was_left_as_published() {
    let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32_768});
    let folder = llama().with(json!({"max_position_embeddings": 40_960, "rope_scaling": yarn})).as_model();
    assert_eq!(Config::read(folder.path()).unwrap().max_context(), 131_072);
}

fn qwen_with_yarn(key: &str, value: Value) -> Case {
    let mut case = REFERENCES.models["qwen3-yarn"].clone();
    case.config["rope_scaling"][key] = value;
    case
}

#[test]
fn yarns_attn_factor_multiplies_its_amplitude() {
    let with = |key, value: f64| answer(qwen_with_yarn(key, json!(value)).as_model().path()).concat();
    // As DeepSeek-R1-0528-Qwen3-8B has it: 1 / (1 + 0.1 ln 4).
    let cancelled = with("attn_factor", 0.878_248_856_286_941_9);
    assert!(distance(&cancelled, &with("attention_factor", 1.0)) < 1e-3);
    assert!(distance(&cancelled, &with("attn_factor", 1.0)) > 1e-2);
}

#[test]
fn yarn_refuses_the_keys_that_it_does_not_follow() {
    let mut both = qwen_with_yarn("attn_factor", json!(0.5));
    both.config["rope_scaling"]["attention_factor"] = json!(1);
    assert_names(Config::read(both.as_model().path()), &["`rope_scaling.attn_factor`", "`attention_factor`"]);
    for (key, value) in [
        ("alpha", json!(1000)),
        ("llama_4_scaling_beta", json!(0.1)),
        ("extrapolation_factor", json!(0.5)),
        ("apply_yarn_scaling", json!(false)),
    ] {
        assert_names(Config::read(qwen_with_yarn(key, value).as_model().path()), &[&format!("`rope_scaling.{key}`")]);
    }
}

#[test]
fn rope_scaling_does_not_silently_replace_rope_parameters() {
    let newer = &REFERENCES.models["llama3-newer-spelling"];
    let with = |case: &Case, scaling: Value| case.with(json!({"rope_scaling": scaling})).as_model();
    let linear = json!({"rope_type": "linear", "factor": 2});
    assert_names(Config::read(with(newer, linear).path()), &["`rope_parameters.rope_theta`", "`rope_scaling`"]);
    let expected = answer(newer.as_model().path());
    for harmless in [json!({}), newer.config["rope_parameters"].clone()] {
        assert_eq!(answer(with(newer, harmless).path()), expected);
    }

    let mut older = REFERENCES.models["ministral3"].clone();
    let expected = answer(older.as_model().path());
    let section = older.config.as_object_mut().unwrap().remove("rope_parameters").unwrap();
    assert_eq!(answer(with(&older, section).path()), expected);
}

#[test]
fn broken_weights_are_named() {
    let folder = llama().as_model();
    let path = folder.path().join("model.safetensors");
    let (bytes, refused) = (fs::read(&path).unwrap(), || load(folder.path(), &usual()));
    for (content, cause) in [
        (&bytes[..bytes.len() - 1], "truncated"),
        (&bytes[..100], "truncated"),
        (&bytes[..0], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n".as_slice(), "Git LFS"),
        (b"<!DOCTYPE html><html></html>".as_slice(), "not a safetensors file"),
    ] {
        fs::write(&path, content).unwrap();
        assert_names(refused(), &["model.safetensors", cause]);
    }
    const NAME: &str = "model.layers.1.mlp.up_proj.weight";
    let good = &llama().values()[NAME];
    for (tensor, cause) in [
        (None, "missing"),
        (good.t().unwrap().contiguous().ok(), "shape"),
        (good.to_dtype(DType::U8).ok(), "U8"),
        (good.log().ok(), "not a finite number"),
    ] {
        let mut tensors = llama().values();
        tensors.remove(NAME);
        tensors.extend(tensor.map(|tensor| (NAME.to_owned(), tensor)));
        save(&tensors, &path);
        assert_names(refused(), &[NAME, cause]);
    }
    fs::remove_file(&path).unwrap();
    assert_names(refused(), &["only safetensors"]);
}

#[test]
fn a_pool_that_cannot_be_had_is_named() {
    let folder = llama().as_model();
    for kernels in crate::common::kernel_sets() {
        assert_names(
            load(folder.path(), &Options { blocks: 1 << 31, block_size: 1 << 20, ..options(kernels) }),
            &["KV pool"],
        );
    }
    assert_names(load(folder.path(), &Options { blocks: 0, ..usual() }), &["0 blocks"]);
}

#[test]
fn an_unsupported_adapter_is_named() {
    let (adapters, plain) = (loaded(llama().as_model().path()).adapters, &REFERENCES.adapters["plain"]);
    for (key, value) in [
        ("use_dora", json!(true)),
        ("bias", json!("all")),
        ("lora_bias", json!(true)),
        ("modules_to_save", json!(["lm_head"])),
        ("fan_in_fan_out", json!(true)),
        ("layer_replication", json!([[0, 2]])),
        ("init_lora_weights", json!("pissa")),
        ("peft_type", json!("IA3")),
        ("alora_invocation_tokens", json!([101])),
        ("rank_pattern", json!({"(": 2})),
        ("r", json!(513)),
        ("an_option_of_a_later_release", json!(true)),
    ] {
        assert_names(adapters.load(plain.with(json!({key: value})).as_adapter().path()), &[&format!("`{key}`")]);
    }
    assert_names(adapters.load(plain.with(json!({"r": 4})).as_adapter().path()), &["lora_A", "shape"]);
    let mut with_head = plain.clone();
    with_head.tensors.insert("base_model.model.lm_head.lora_A.weight".into(), vec![3, 48]);
    assert_names(adapters.load(with_head.as_adapter().path()), &["lm_head.lora_A"]);

    let folder = plain.as_adapter();
    fs::File::options().write(true).open(folder.path().join(ADAPTER_FILES[1])).unwrap().set_len(5000).unwrap();
    assert_names(adapters.size(folder.path()), &[ADAPTER_FILES[1], "truncated"]);
}

#[test]
fn an_adapters_digest_follows_its_effect() {
    let (adapters, plain) = (loaded(llama().as_model().path()).adapters, &REFERENCES.adapters["plain"]);
    let digest = |change: Value| adapters.load(plain.with(change).as_adapter().path()).unwrap().digest;
    let original = digest(json!({}));
    assert_eq!(digest(json!({"lora_dropout": 0.1, "base_model_name_or_path": "elsewhere"})), original);
    for change in [json!({"lora_alpha": 7}), json!({"use_rslora": true}), json!({"alora_invocation_tokens": [1]})] {
        assert_ne!(digest(change), original);
    }
}
