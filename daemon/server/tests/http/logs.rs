//! What is logged, and what happens when nobody reads it.

use std::process::Command;

use kvlodge_tests::{Daemon, Signal, eventually, prompt};
use serde_json::json;

use crate::capped::Capped;
use crate::shared::DAEMON;
use crate::{CHAT, PROGRAM};

fn lost_lines(daemon: &Daemon) -> f64 {
    daemon.metric("kvlodge_lost_log_lines_total", &[])
}

fn assert_serves_and_stops(mut daemon: Daemon) {
    daemon.tenant("polite").complete(&prompt(1, 4), json!({}));
    assert_eq!(["/healthz", "/readyz"].map(|probe| daemon.admin().get(probe).status), [200, 200]);
    daemon.signal(Signal::TERM);
    assert!(daemon.wait().success());
}

#[test]
fn with_the_reader_of_stderr_gone_only_lines_are_lost() {
    let (daemon, pipe) = Daemon::start_piped(PROGRAM, &Capped::manifests());
    drop(pipe);
    (0..10).for_each(|_| _ = daemon.tenant("polite").get("/v1/models").ok());
    eventually("the lines to be counted", || (lost_lines(&daemon) >= 10.0).then_some(()));
    assert_serves_and_stops(daemon);
}

#[test]
fn with_stderr_unread_only_lines_are_lost() {
    let (daemon, _unread) = Daemon::start_piped(PROGRAM, &Capped::manifests());
    let client = daemon.client(&[("x-request-id", &"x".repeat(128))]);
    eventually("lines to be lost", || {
        (0..500).for_each(|_| assert_eq!(client.get("/v1/models").status, 401));
        (lost_lines(&daemon) > 0.0).then_some(())
    });
    assert_serves_and_stops(daemon);
}

#[test]
fn a_failed_start_does_not_wait_for_stderr() {
    let mut command = Command::new(PROGRAM);
    kvlodge_tests::assert_fails_without_stderr(command.args(["serve", "-f", "/no/manifests/here"]));
}

#[test]
fn an_unknown_route_is_logged_without_its_query_and_is_no_label() {
    let path = format!("/v1/unheard-of/{}", "a".repeat(1000));
    DAEMON.client(&[("x-request-id", "unknown-1")]).post(&path, "{}").refused(404, "no route");
    let line = DAEMON.logged_request("unknown-1");
    assert_eq!(
        json!([line["method"], line["path"], line["status"], line["error"]]),
        json!(["POST", path[..200], 404, "unknown_route"])
    );
    DAEMON.client(&[("x-request-id", "unknown-2")]).get(&format!("{CHAT}?key=sk-typed")).refused(405, "no route");
    assert_eq!(DAEMON.logged_request("unknown-2")["path"], CHAT);

    let on_admin_port = DAEMON.admin().get("/v1/unheard-of");
    assert!(on_admin_port.status == 404 && on_admin_port.text.contains("tenant port"), "{}", on_admin_port.text);
    eventually("the line", || DAEMON.logged("request").into_iter().find(|line| line["path"] == "/v1/unheard-of"));
    assert!(!DAEMON.admin().get("/metrics").text.contains("unheard-of"));
}

#[test]
fn a_wrong_base_url_gets_a_hint() {
    let client = DAEMON.client(&[]);
    for (path, hint) in [
        ("/chat/completions", "the route is /v1/chat/completions, so add /v1 to the client's base URL"),
        ("/models", "add /v1"),
        ("/models/smol", "add /v1"),
        ("/v1/v1/messages", "the route is /v1/messages, so remove /v1 from the client's base URL"),
        ("/v1/v1/chat/completions", "remove /v1"),
        ("/v1/tokenize", "remove /v1"),
    ] {
        assert_eq!(client.post(path, "{}").refused(404, hint)["error"]["code"], "unknown_route");
    }
    for path in ["/embeddings", "/v1/embeddings", "/v1/models"] {
        assert!(!client.post(path, "{}").text.contains("base URL"), "{path}");
    }
}
