//! Each limit is refused by name, under a cap on memory. `budgets.rs` has the queue's, and `images.rs` an image's.

use std::io::Write;
use std::process::Command;

use kvlodge_tests::{Manifests, Response, completion, costly, merged, seeded_values};
use serde_json::{Map, Value, json};

use crate::capped::Capped;
use crate::{CHAT, COMPLETIONS, PROGRAM, chat};

fn numbered(count: usize, value: Value) -> Value {
    Map::from_iter((0..count).map(|number| (number.to_string(), value.clone()))).into()
}

#[test]
fn a_field_is_taken_at_its_limit_and_refused_past_it() {
    let capped = Capped::new();
    type Field = (&'static str, usize, fn(usize) -> Value, &'static str);
    let fields: [Field; 11] = [
        (COMPLETIONS, 16, |n| json!({"n": n}), "`n`: 17 is over the limit of 16"),
        (COMPLETIONS, 128, |prompts| json!({"prompt": vec!["a"; prompts], "n": 2}), "limit of 256"),
        (COMPLETIONS, 20, |top| json!({"logprobs": top}), "limit of 20"),
        (COMPLETIONS, 10_000, |count| json!({"stop": vec!["a"; count]}), "limit of 10000"),
        (COMPLETIONS, 1024, |bytes| json!({"stop": "a".repeat(bytes)}), "limit of 1024 bytes"),
        (COMPLETIONS, 256, |count| json!({"stop_token_ids": vec![5; count]}), "limit of 256"),
        (COMPLETIONS, 16_384, |count| json!({"logit_bias": numbered(count, json!(1))}), "limit of 16384"),
        (COMPLETIONS, 4096, |bytes| json!({"cache_salt": "a".repeat(bytes)}), "1 to 4096 bytes"),
        (COMPLETIONS, 128, |depth| json!({"x": (1..depth).fold(json!(0), |inner, _| json!([inner]))}), "limit of 128"),
        (CHAT, 20, |top| json!({"logprobs": true, "top_logprobs": top}), "limit of 20"),
        (
            CHAT,
            256,
            |bytes| json!({"tools": [{"type": "function", "function": {"name": "a".repeat(bytes)}}]}),
            "1 to 256",
        ),
    ];
    for (route, limit, field, words) in fields {
        let body = |size| merged(if route == CHAT { chat("A", "B") } else { completion(&[5]) }, field(size));
        assert_eq!(capped.rude.post(route, body(limit)).status, 200, "{words}");
        capped.rude.post(route, body(limit + 1)).refused(400, words);
    }
    capped.is_unharmed_within(64);
}

#[test]
fn a_request_that_would_grow_huge_is_refused_before_it_does() {
    let capped = Capped::new();
    for (fields, words) in [
        (json!({"prompt": vec![vec![5; 600]; 16], "n": 16, "echo": true, "logprobs": 20}), "limit of 3000000"),
        (json!({"prompt": vec!["a"; 16], "n": 16, "max_tokens": null, "logprobs": 20}), "limit of 3000000"),
        (costly::echoes(8000), "limit of 128 MiB"),
    ] {
        capped.rude.post(COMPLETIONS, merged(completion(&[]), fields)).refused(400, words);
    }
    for (item, count, words) in
        [("0,", 1 << 20, "1048576 values"), ("{},", 1 << 16, "65536 objects"), ("[", 30 << 20, "limit of 128")]
    {
        capped.rude.post("/tokenize", format!(r#"{{"x": [{}0]}}"#, item.repeat(count))).refused(400, words);
    }
    // The tokenizer would take gigabytes for the longer ones.
    for text in
        [("word ", 1 << 18), ("word ", 6 << 20), ("7", 1 << 20), ("7", 30 << 20)].map(|(text, n)| text.repeat(n))
    {
        let messages = format!(r#"{{"messages": [{{"role": "user", "content": "{text}"}}]}}"#);
        capped.rude.post(CHAT, messages).refused(400, "maximum context length");
        capped.rude.post(COMPLETIONS, format!(r#"{{"prompt": "{text}"}}"#)).refused(400, "maximum context length");
    }
    capped.is_unharmed_within(256);
}

#[test]
fn a_body_or_a_head_past_its_limit_is_refused() {
    let (capped, body) = (Capped::new(), vec![b' '; (32 << 20) + 1]);
    let announced = capped.rude.open("/tokenize", &format!("content-length: {}", body.len()));
    let mut unannounced = capped.rude.open("/tokenize", "transfer-encoding: chunked");
    write!(unannounced, "{:x}\r\n", body.len()).unwrap();
    unannounced.write_all(&body).unwrap();
    for connection in [announced, unannounced] {
        Response::read(connection).refused(413, "limit of 32 MiB");
    }
    let padded = capped.rude.open("/tokenize", &format!("x-padding: {}", "a".repeat(256 << 10)));
    assert_eq!(Response::peek_status(&padded), 431);
    capped.is_unharmed_within(64);
}

#[test]
fn two_thousand_unlisted_tenants_can_be_active() {
    let mut manifests = Capped::manifests();
    manifests.policy["trustedHeader"] = json!({"allowUnauthenticated": true});
    manifests.policy["unlistedTenants"] = json!({});
    let capped = Capped::start(&manifests);
    let guest = |number: usize| capped.daemon.client(&[("x-tenant-id", &number.to_string())]);
    // Each takes more steps than this test lasts. Those that do not fit the pool wait, which costs the test nothing.
    let endless = merged(completion(&[5; 200]), json!({"max_tokens": null, "stream": true})).to_string();
    let active: Vec<_> = (0..2000).map(|number| guest(number).begin(COMPLETIONS, &endless)).collect();
    assert!(active.iter().all(|connection| Response::peek_status(connection) == 200));
    guest(2000).post(COMPLETIONS, completion(&[5])).refused(429, "2000 unlisted tenants");
    capped.is_unharmed_within(256);
}

#[test]
fn check_names_the_limit_that_a_manifest_is_past() {
    let refused = |manifests: &Manifests, padded_to: Option<u64>, words: &str| {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(manifests.to_string().as_bytes()).unwrap();
        padded_to.into_iter().for_each(|bytes| file.as_file().set_len(bytes).unwrap());
        let capped = ["-c", r#"ulimit -d 524288 && exec "$0" check -f "$1""#, PROGRAM];
        crate::commands::fails(Command::new("sh").args(capped).arg(file.path()).output().unwrap(), &[words]);
    };
    let mut manifests = Capped::manifests();
    refused(&manifests, Some(8 << 30), "at most 4 MiB");
    let noise = seeded_values("noise", 2 << 20).into_iter().map(|value| char::from((value * 13.0 + 110.0) as u8));
    manifests.policy["sharedPrefixes"] = json!([{"name": "noise", "text": String::from_iter(noise)}]);
    refused(&manifests, None, "limit of 1 MiB");
    let crowd = Manifests::new(8, numbered(2001, json!({})));
    refused(&crowd, None, "at most 2000");
}
