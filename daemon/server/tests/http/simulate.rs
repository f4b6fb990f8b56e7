//! `kvlodge simulate`, on traces as people save them.

use std::io::Write;
use std::process::Command;

use flate2::write::GzEncoder;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

const TRACE: &str = r#"{"timestamp": 0, "input_length": 1100, "output_length": 9, "hash_ids": [1, 2, 3]}
{"timestamp": 9, "input_length": 600, "output_length": 9, "hash_ids": [1, -4]}
{"timestamp": 20.5, "input_length": 1600, "output_length": 9, "hash_ids": [1, 2, 5, 6]}
"#;

fn simulate(trace: &[u8], args: &[&str]) -> Result<Value, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(trace).unwrap();
    let output =
        Command::new(crate::PROGRAM).arg("simulate").arg(file.path()).arg("--json").args(args).output().unwrap();
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8(output.stderr).unwrap())
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_form_of_a_trace_gives_the_same_figures() {
    let (first, rest) = TRACE.split_at(TRACE.find('\n').unwrap() + 1);
    let array = format!("[{}]", TRACE.trim().replace('\n', ","));
    let requests: Vec<Value> = serde_json::from_str(&array).unwrap();
    let forms = [
        array.clone().into(),
        TRACE.replace("1100", "\"1100\"").replace("[1, 2, 3]", r#"["1", "2", "3"]"#).into(),
        serde_json::to_vec_pretty(&requests).unwrap(),
        requests.iter().flat_map(|request| serde_json::to_vec_pretty(request).unwrap()).collect(),
        TRACE.replace("00,", "00.0,").replace("[1, 2, 5", "[1.0, 2e0, 5").into(),
        TRACE.into(),
        TRACE.trim().into(),
        format!("\u{feff}{first}\n\u{feff}{rest}").replace('\n', "\r\n").into_bytes(),
        format!("{rest}{first}").into_bytes(),
        format!("\u{feff}{TRACE}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        [gzip(first), gzip(rest)].concat(),
    ];
    for (form, eviction) in forms.iter().zip(["default", "lru", "optimal"].iter().cycle()) {
        let figures = simulate(form, &["--blocks", "9", "--eviction", eviction]).unwrap();
        assert_eq!((&figures["prompt_tokens"], &figures["cached_tokens"]), (&3300.into(), &(512 + 1024).into()));
    }
    assert_eq!(simulate(TRACE.as_bytes(), &["--blocks", "3", "--replicas", "2"]).unwrap()["oversized_requests"], 1);
}

#[test]
fn a_recurrent_model_reuses_only_up_to_a_snapshot() {
    let fourth = r#"{"timestamp": 30, "input_length": 700, "hash_ids": [1, 7]}"#;
    let trace = format!("{TRACE}{fourth}");
    let cached = |more: &[&str]| {
        let figures = simulate(trace.as_bytes(), &[&["--blocks", "90"], more].concat())?;
        Ok::<_, String>((figures["cached_tokens"].as_u64().unwrap(), figures["oversized_requests"].as_u64().unwrap()))
    };
    assert_eq!(cached(&[]), Ok((512 + 1024 + 512, 0)));
    // The second prompt finds no snapshot after the first block, and leaves one for the fourth.
    assert_eq!(cached(&["--snapshot-blocks", "4"]), Ok((1024 + 512, 0)));
    assert_eq!(cached(&["--snapshot-blocks", "88"]).unwrap().1, 2);
    assert!(cached(&["--snapshot-blocks", "4", "--replicas", "2"]).unwrap_err().contains("for one replica"));
}

/// The share that is reused of the one prompt in eight that returns, 64 requests later, in a pool that holds 16.
fn reuse_when_told(field: &str, returning: Value, other: Value) -> f64 {
    let request = |prompt: usize, told: &Value| json!({"input_length": 512, "hash_ids": [prompt], field: told});
    let mut rng = StdRng::seed_from_u64(1);
    let returns: Vec<bool> = (0..2000).map(|_| rng.random_ratio(1, 8)).collect();
    let mut trace = Vec::new();
    for prompt in 0..returns.len() {
        trace.push(request(prompt, if returns[prompt] { &returning } else { &other }));
        if prompt >= 64 && returns[prompt - 64] {
            trace.push(request(prompt - 64, &other));
        }
    }
    let figures = simulate(&serde_json::to_vec(&trace).unwrap(), &["--blocks", "16"]).unwrap();
    figures["cached_tokens"].as_f64().unwrap() / (512 * (trace.len() - returns.len())) as f64
}

#[test]
fn eviction_hears_what_a_trace_says_of_each_answer() {
    for (field, returning, other, is_told) in [
        ("finish_reason", json!("tool_calls"), json!("stop"), true),
        ("finish_reason", json!("max_tokens"), json!(" Tool_Use"), true),
        ("finish_reason", json!("end_turn"), json!(null), true),
        ("finish_reason", json!("tool_calls"), json!("tool_use"), false),
        ("finish_reason", json!("abort"), json!(0), false),
        ("output_length", json!("900"), json!(9.0), true),
        ("output_length", json!(""), json!(-1), false),
    ] {
        let case = format!("{field}: {returning} and {other}");
        let share = reuse_when_told(field, returning, other);
        assert!(if is_told { share > 0.8 } else { share < 0.4 }, "{case} reuse {share}");
    }
}

#[test]
fn a_trace_that_cannot_be_read_is_refused_with_its_line() {
    let refusal = |trace: &[u8], size| simulate(trace, &["--blocks", "9", "--block-size", size]).unwrap_err();
    assert!(refusal(TRACE.as_bytes(), "16").contains("line 1: input_length 1100 does not go with 3 hash_ids"));
    assert!(refusal(TRACE.replace("1600", "\"x\"").as_bytes(), "512").contains("line 3"));
    assert!(refusal(&TRACE.as_bytes()[..100], "512").contains("line 2"));
    assert!(refusal(&gzip(TRACE)[..60], "512").contains("line"));
    assert!(refusal(b"\n", "512").contains("no requests"));
    for (from, to, words) in [
        ("600,", "600.5,", "line 2: input_length 600.5"),
        ("600,", "NaN,", "request 2, line 2: input_length: expected value"),
        ("600,", "-600,", "line 2: input_length -600"),
        ("-4]", "9007199254740993.0]", "line 2: hash_ids has 9007199254740"),
        ("\"timestamp\": 9,", "", "line 2: it has no timestamp"),
        ("\"timestamp\": 0,", "", "line 2: it has a timestamp"),
        ("{\"timestamp\": 0", "[{\"timestamp\": 0", "the array is not closed"),
        ("\"timestamp\": 0", "\"timestamp\": {\"0\": 0}", "orient=\"records\""),
    ] {
        let message = refusal(TRACE.replacen(from, to, 1).as_bytes(), "512");
        assert!(message.contains(words), "{message}");
    }
    let endless = format!("{{\"note\": \"{}\"}}", "x".repeat(16 << 20));
    assert!(refusal(endless.as_bytes(), "512").contains("limit of 16 MiB"));
}
