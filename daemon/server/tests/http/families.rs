//! What some families ask of the daemon beyond their arithmetic.

use std::fs;
use std::path::Path;
use std::process::Command;

use kvlodge_tests::{Daemon, Manifests, merged, prompt, write_small_model};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{CHAT, PROGRAM, chat};

pub fn small_model_with(change: impl FnOnce(Value) -> Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    write_small_model(folder.path());
    edit_config(folder.path(), change);
    folder
}

fn edit_config(folder: &Path, change: impl FnOnce(Value) -> Value) {
    let path = folder.join("config.json");
    fs::write(&path, change(serde_json::from_slice(&fs::read(&path).unwrap()).unwrap()).to_string()).unwrap();
}

/// Gives the tensors the names that they have beside a tower.
fn rename_tensors(folder: &Path) {
    let path = folder.join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let header = str::from_utf8(header).unwrap().replace("\"model.", "\"language_model.model.");
    fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()).unwrap();
}

#[test]
fn a_model_whose_tower_is_not_implemented_serves_text_and_refuses_images() {
    let folder = small_model_with(|llama| merged(llama, json!({"model_type": "mistral"})));
    let manifests = Manifests::of_model(folder.path(), 8, json!({"a": {}}));
    edit_config(
        folder.path(),
        |text| json!({"model_type": "mistral3", "text_config": text, "vision_config": {"model_type": "pixtral"}}),
    );
    rename_tensors(folder.path());
    fs::write(folder.path().join("preprocessor_config.json"), "{}").unwrap();
    let inspected = Command::new(PROGRAM).arg("inspect").arg(folder.path()).output().unwrap();
    let report = String::from_utf8(inspected.stdout).unwrap();
    assert!(inspected.status.success() && report.contains("served as text only"), "{report}");

    let daemon = Daemon::start(PROGRAM, &manifests);
    let client = daemon.tenant("a");
    assert_eq!(client.post(CHAT, chat("A", "B")).ok()["usage"]["completion_tokens"], 1);
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}});
    let body = merged(chat("A", "B"), json!({"messages": [{"role": "user", "content": [image]}]}));
    client.post(CHAT, body).refused(400, "vision tower");
}

#[test]
fn max_context_or_else_the_pool_chooses_the_factors_of_long_rope() {
    let answer = |short: u8, long: u8, blocks, context: Option<usize>| {
        let rope = json!({
            "rope_type": "longrope", "original_max_position_embeddings": 64,
            "short_factor": vec![short; 16], "long_factor": vec![long; 16],
        });
        let folder = small_model_with(|llama| merged(llama, json!({"rope_scaling": rope})));
        let mut manifests = Manifests::of_model(folder.path(), blocks, json!({"a": {}}));
        manifests.model["maxContext"] = json!(context);
        let daemon = Daemon::start(PROGRAM, &manifests);
        daemon.tenant("a").complete(&prompt(1, 20), json!({"logprobs": 3}))["choices"][0]["logprobs"].clone()
    };
    let (short, long) = (answer(1, 1, 8, Some(65)), answer(9, 9, 8, Some(64)));
    assert_ne!(short, long);
    let expected = [short, long];
    assert_eq!([answer(1, 9, 8, Some(64)), answer(1, 9, 8, Some(65))], expected);
    assert_eq!([answer(1, 9, 4, None), answer(1, 9, 5, None)], expected);
}

#[test]
fn a_spare_key_beside_linear_scaling_is_named_in_the_log() {
    let rope = json!({"rope_type": "linear", "factor": 2, "finetuned": true});
    let folder = small_model_with(|llama| merged(llama, json!({"rope_scaling": rope})));
    let daemon = Daemon::start(PROGRAM, &Manifests::of_model(folder.path(), 8, json!({"a": {}})));
    assert!(daemon.log().contains("`rope_scaling.finetuned`"), "{}", daemon.log());
}
