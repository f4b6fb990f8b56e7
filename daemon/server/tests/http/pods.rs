use std::fs;
use std::net::TcpStream;
use std::process::Command;

use kvlodge_crds::{ManifestFiles, ReplicaReport};
use kvlodge_tests::{Daemon, Manifests, Signal, completion, eventually, merged, prompt};
use serde_json::json;

use crate::{COMPLETIONS, PROGRAM};

#[test]
fn a_pod_follows_its_mounted_settings_and_drains_on_sigterm() {
    let folder = tempfile::tempdir().unwrap();
    let (source, mounted) = (folder.path().join("manifests.json"), folder.path().join("settings"));
    let mut files = ManifestFiles::new(vec![source.clone()]);
    let mut resolve = |manifests: &Manifests, previous| {
        fs::write(&source, manifests.to_string()).unwrap();
        files.load(previous).unwrap().settings
    };
    let mount = |bytes: &[u8]| {
        fs::write(folder.path().join("next"), bytes).unwrap();
        fs::rename(folder.path().join("next"), &mounted).unwrap();
    };
    let valid = resolve(&Manifests::new(8, json!({"acme": {}})), None);
    let mut greedy = Manifests::new(8, json!({"acme": {"memory": {"guaranteed": "100%"}}, "newcomer": {}}));
    greedy.policy["sharedPrefixes"] = json!([{"name": "greeting", "text": "Hello"}]);
    let overcommitted = resolve(&greedy, Some(&valid));

    // A pod that starts during an invalid edit enforces the last valid policy too.
    mount(&overcommitted.encode().unwrap());
    let mut daemon = Daemon::spawn(Command::new(PROGRAM).args(["serve", "--settings"]).arg(&mounted)).ready();
    let report = || serde_json::from_value::<ReplicaReport>(daemon.cache()).unwrap();
    assert_eq!(report().settings_hash, overcommitted.hash());
    assert!(report().policy_error.unwrap().contains("exceed the pool"));
    assert_eq!(["acme", "newcomer"].map(|name| daemon.tenant(name).get("/v1/models").status), [200, 401]);

    mount(&valid.encode().unwrap());
    let accepted =
        eventually("the new settings", || Some(report()).filter(|report| report.settings_hash == valid.hash()));
    assert_eq!((accepted.policy_error, accepted.largest_request["acme"], accepted.pool_blocks), (None, 128, 8));
    mount(b"not settings");
    eventually("the refusal", || report().policy_error);
    assert_eq!(report().settings_hash, valid.hash());

    let body = merged(completion(&prompt(1, 4)), json!({"max_tokens": 16}));
    let mut stream = daemon.tenant("acme").stream(COMPLETIONS, body);
    stream.next().unwrap();
    // 256 choices in turn keep the daemon alive for as long as this test needs to look at it.
    let endless = merged(completion(&[]), json!({"prompt": vec!["a"; 16], "n": 16, "max_tokens": 100}));
    let begun = daemon.tenant("acme").stream(COMPLETIONS, endless);

    daemon.signal(Signal::TERM);
    eventually("the port to close", || TcpStream::connect(&daemon.address).err());
    assert_eq!(["/readyz", "/healthz"].map(|probe| daemon.admin().get(probe).status), [503, 200]);
    drop(begun);
    assert_eq!(stream.last().unwrap()["usage"]["completion_tokens"], 16);
    assert!(daemon.wait().success());
}
