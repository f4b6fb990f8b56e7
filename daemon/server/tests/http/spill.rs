//! Blocks on disk, across evictions, restarts and crashes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kvlodge_tests::{Daemon, Manifests, Signal, eventually, prompt};
use serde_json::{Value, json};

use crate::{PROGRAM, reuse};

fn ask(daemon: &Daemon, tenant: &str, seed: u32) -> (u64, Value) {
    let answer = daemon.tenant(tenant).complete(&prompt(seed, 49), json!({"max_tokens": 2, "logprobs": 3}));
    (reuse(&answer).0, answer["choices"].clone())
}

fn files(volume: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(volume.join("replica-0")).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|end| end == "block")).collect()
}

fn until_three_are_written(daemon: &Daemon) {
    let written = || daemon.metric("kvlodge_spill_blocks_total", &[("outcome", "written")]);
    eventually("the writes", || (written() == 3.0).then_some(()));
}

#[test]
fn blocks_outlive_evictions_and_restarts_but_not_damage_or_a_new_salt() {
    let volume = tempfile::tempdir().unwrap();
    let mut manifests = Manifests::new(4, json!({"a": {}, "b": {}}));
    manifests.model["kvCache"]["spill"] = json!({"path": volume.path(), "size": "20Mi"});
    let until_files = |count| eventually("the disk", || (files(volume.path()).len() == count).then_some(()));

    let mut daemon = Daemon::start(PROGRAM, &manifests);
    let (a, b) = (ask(&daemon, "a", 1).1, ask(&daemon, "b", 2).1);
    until_three_are_written(&daemon);
    assert_eq!(ask(&daemon, "a", 1), (48, a.clone()));
    assert_eq!(ask(&daemon, "a", 3).0, 0);
    let last = ask(&daemon, "a", 3).1;
    daemon.signal(Signal::TERM);
    assert!(daemon.wait().success());
    until_files(9);

    let daemon = Daemon::start(PROGRAM, &manifests);
    assert_eq!([ask(&daemon, "a", 3), ask(&daemon, "b", 2)], [(48, last), (48, b.clone())]);
    until_three_are_written(&daemon);
    // A pipe that nobody reads in place of the next file holds the writer in the middle of a write.
    assert!(Command::new("mkfifo").arg(volume.path().join("replica-0/unfinished")).status().unwrap().success());
    assert_eq!(ask(&daemon, "a", 1), (48, a.clone()), "a stalled disk stalls no step");
    let pipe = fs::File::open(volume.path().join("replica-0/unfinished")).unwrap();
    drop(daemon);
    drop(pipe);

    let daemon = Daemon::start(PROGRAM, &manifests);
    assert_eq!(ask(&daemon, "a", 1), (48, a.clone()));
    manifests.tenant("a")["salt"] = json!({"generation": 2});
    daemon.edit(&manifests);
    // The first block of b's was being replaced when the daemon was killed.
    until_files(2);
    assert_eq!(ask(&daemon, "b", 2).1, b);
    assert_eq!(ask(&daemon, "a", 1), (0, a));
    until_three_are_written(&daemon);

    for file in files(volume.path()) {
        let mut bytes = fs::read(&file).unwrap();
        bytes[1000] ^= 1;
        fs::write(file, bytes).unwrap();
    }
    assert_eq!(ask(&daemon, "b", 2), (0, b));
    assert_eq!(daemon.metric("kvlodge_spill_blocks_total", &[("outcome", "damaged")]), 1.0);
}
