//! Spans reach a collector.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;

use kvlodge_tests::{Daemon, Manifests, eventually};
use serde_json::json;

#[test]
fn a_request_continues_its_callers_trace_and_shows_no_prompt_or_key() {
    let (collector, mut file) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::NamedTempFile::new().unwrap());
    write!(file, "{}", Manifests::new(8, json!({"acme": {}}))).unwrap();
    let mut command = Command::new(crate::PROGRAM);
    command.args(["serve", "-f"]).arg(file.path()).env("OTEL_BSP_SCHEDULE_DELAY", "50");
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", collector.local_addr().unwrap()));
    let daemon = Daemon::spawn(&mut command).ready();

    let (key, parent) = (Manifests::key("acme"), format!("00-{}-{}-01", "61".repeat(16), "62".repeat(8)));
    let client = daemon.client(&[("x-api-key", &key), ("traceparent", &parent)]);
    client.post(crate::COMPLETIONS, json!({"prompt": "confidential", "max_tokens": 1})).ok();

    collector.set_nonblocking(true).unwrap();
    let (stream, _) = eventually("an export", || collector.accept().ok());
    stream.set_nonblocking(false).unwrap();
    let mut export = BufReader::new(stream);
    let head: Vec<_> = export.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(head[0].starts_with("POST /v1/traces "), "{head:?}");
    let mut body =
        vec![0; head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap()];
    export.read_exact(&mut body).unwrap();
    // Protocol buffers hold ids and strings as they are.
    let body = String::from_utf8_lossy(&body);
    for shown in ["aaaaaaaaaaaaaaaa", "bbbbbbbb", crate::COMPLETIONS, "acme", "kvlodge.miss_reason", "input_tokens"] {
        assert!(body.contains(shown), "{shown} is not in {body:?}");
    }
    assert!(!body.contains("confidential") && !body.contains(&key));
}
