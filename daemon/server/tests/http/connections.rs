//! Clients that stall cannot keep the daemon from stopping, or take all its file descriptors.

use std::io::Write;
use std::net::TcpStream;
use std::path::Path;

use kvlodge_tests::{Daemon, Response, Signal, completion, costly, eventually, prompt};
use serde_json::json;

use crate::capped::Capped;
use crate::{COMPLETIONS, PROGRAM, reuse};

const HALF_A_HEAD: &[u8] = b"POST /tokenize HTTP/1.1\r\nho";

fn with_spill(volume: &Path) -> Daemon {
    let mut manifests = Capped::manifests();
    manifests.model["kvCache"]["spill"] = json!({"path": volume, "size": "100Mi"});
    Daemon::start_with(PROGRAM, &manifests, &["--threads", "1"])
}

fn reused(daemon: &Daemon, seed: u32) -> u64 {
    reuse(&daemon.tenant("polite").complete(&prompt(seed, 49), json!({}))).0
}

fn send(address: &str, bytes: &[u8]) -> TcpStream {
    let mut connection = TcpStream::connect(address).unwrap();
    connection.write_all(bytes).unwrap();
    connection
}

#[test]
fn half_sent_requests_hold_up_neither_the_spill_nor_the_exit() {
    let volume = tempfile::tempdir().unwrap();
    let mut daemon = with_spill(volume.path());
    let _heads = [&daemon.address, &daemon.admin_address].map(|address| send(address, HALF_A_HEAD));
    let _admin_body = daemon.admin().open("/healthz", "content-length: 2");
    let body = daemon.tenant("rude").announce("/tokenize", 2);
    assert_eq!(reused(&daemon, 1), 0);

    daemon.signal(Signal::TERM);
    Response::read(body).refused(503, "the daemon is stopping");
    assert!(daemon.wait().success());
    assert!(!daemon.log().contains("read header from client timeout"), "the head was waited out");
    assert_eq!(reused(&with_spill(volume.path()), 1), 48);
}

#[test]
fn the_spill_does_not_wait_for_an_answer_to_be_read() {
    let volume = tempfile::tempdir().unwrap();
    let mut daemon = with_spill(volume.path());
    let unread = daemon.tenant("rude").begin(COMPLETIONS, costly::echoes(1000));
    assert_eq!(Response::peek_status(&unread), 200);

    daemon.signal(Signal::TERM);
    let written = || daemon.metric("kvlodge_spill_blocks_total", &[("outcome", "written")]);
    eventually("the spill", || (written() == f64::from(1000 / 16)).then_some(()));
    assert_eq!(Response::read(unread).ok()["choices"].as_array().unwrap().len(), 256);
    assert!(daemon.wait().success());
}

#[test]
fn connections_cannot_take_all_file_descriptors() {
    kvlodge_tests::allow_many_connections();
    let volume = tempfile::tempdir().unwrap();
    let mut daemon = with_spill(volume.path());
    assert_eq!(reused(&daemon, 1), 0);
    daemon.signal(Signal::TERM);
    assert!(daemon.wait().success());

    let daemon = with_spill(volume.path());
    daemon.cap_open_files(256);
    let stall = |address: &String| {
        let openings = [&b""[..], HALF_A_HEAD, b"GET /health HTTP/1.1\r\n\r\n"];
        openings.into_iter().cycle().take(300).map(|opening| send(address, opening)).collect::<Vec<_>>()
    };
    let _stalled = [&daemon.address, &daemon.admin_address].map(stall);
    // New connections, which wait behind the stalled ones.
    let probe = send(&daemon.admin_address, b"GET /healthz HTTP/1.1\r\n\r\n");
    assert_eq!(Response::peek_status(&probe), 200);
    let answer = Response::read(daemon.tenant("polite").begin(COMPLETIONS, completion(&prompt(1, 49)))).ok();
    assert_eq!(reuse(&answer).0, 48);
    assert!(!daemon.log().contains("cannot accept"), "the descriptors ran out");

    // Requests in progress are never closed to make room, so these fill the tenant port for good.
    let _busy: Vec<_> = (0..300).map(|_| daemon.tenant("rude").open("/tokenize", "content-length: 2")).collect();
    assert_eq!(Response::peek_status(&send(&daemon.admin_address, b"GET /healthz HTTP/1.1\r\n\r\n")), 200);
    assert!(!daemon.log().contains("cannot accept"), "the descriptors ran out");
}
