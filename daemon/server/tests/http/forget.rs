//! `POST /v1/cache/forget`, on one daemon and on several.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;

use kvlodge_tests::{Daemon, Manifests, Response, Signal, completion, eventually, merged, prompt};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::fleet::{ask, until_heard};
use crate::{COMPLETIONS, PROGRAM, reuse};

const FORGET: &str = "/v1/cache/forget";
const SALT: &str = "the user who leaves";

fn forget(daemon: &Daemon, body: Value) -> Response {
    daemon.tenant("a").post(FORGET, body)
}

fn salted(salt: &str) -> Value {
    json!({"cache_salt": salt})
}

/// Of a prompt with three whole blocks.
fn outcome(daemon: &Daemon, tenant: &str, salt: &str, seed: u32) -> (u64, String) {
    let (answer, _) = ask(daemon, tenant, &prompt(seed, 49), salted(salt));
    let (tokens, reason) = reuse(&answer);
    (tokens, reason.to_owned())
}

fn cold() -> (u64, String) {
    (0, "new".into())
}

fn block_files(volume: &Path) -> usize {
    let paths = fs::read_dir(volume.join("replica-0")).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|end| end == "block")).count()
}

fn join(manifests: &Manifests, volume: &Path, peers: &[String]) -> Daemon {
    let mut manifests = manifests.clone();
    manifests.model["kvCache"]["spill"] = json!({"path": volume, "size": "40Mi"});
    Daemon::start_with(PROGRAM, &manifests, &["--threads", "1", "--peers", &peers.join(",")])
}

#[test]
fn one_salt_or_all_of_a_tenant_go_with_their_history_and_a_running_request_keeps_nothing() {
    let daemon = Daemon::start(PROGRAM, &Manifests::new(60, json!({"a": {}, "b": {}})));
    for (tenant, salt) in [("a", SALT), ("a", "other"), ("b", SALT)] {
        outcome(&daemon, tenant, salt, 1);
    }
    let refusals = [
        (json!({}), "send the `cache_salt`"),
        (json!({"all": false}), "send the `cache_salt`"),
        (json!({"cache_salt": null}), "send the `cache_salt`"),
        (json!({"all": true, "cache_salt": SALT}), "not both"),
        (json!({"all": true, "cache_salt": null}), "not both"),
        (json!({"all": "yes"}), "`all`"),
        (json!({"cache_salt": 7}), "`cache_salt`"),
        (json!({"cache_salt": ""}), "1 to 4096 bytes"),
        (json!([]), "not a JSON object"),
    ];
    for (body, words) in refusals {
        forget(&daemon, body).refused(400, words);
    }
    assert_eq!(daemon.client(&[]).post(FORGET, json!({"all": true})).status, 401);
    assert_eq!(outcome(&daemon, "a", SALT, 1).0, 48);

    let long = merged(completion(&prompt(2, 49)), json!({"max_tokens": 60, "cache_salt": SALT}));
    let mut running = daemon.tenant("a").stream(COMPLETIONS, long);
    running.next().unwrap();
    assert_eq!(forget(&daemon, salted(SALT)).ok(), json!({"forgotten": true, "replicas": 1}));
    assert_eq!(running.last().unwrap()["usage"]["completion_tokens"], 60);
    assert_eq!([1, 2].map(|seed| outcome(&daemon, "a", SALT, seed)), [cold(), cold()]);
    for (tenant, salt) in [("a", SALT), ("a", "other"), ("b", SALT)] {
        assert_eq!(outcome(&daemon, tenant, salt, 1).0, 48);
    }

    forget(&daemon, json!({"all": true})).ok();
    assert_eq!(daemon.metric("kvlodge_cache_bytes", &[("tenant", "a")]), 0.0);
    assert_eq!((outcome(&daemon, "a", "other", 1), outcome(&daemon, "b", SALT, 1).0), (cold(), 48));
    assert!(!daemon.log().contains(SALT));
}

#[test]
fn three_replicas_with_spill_forget_one_salt_while_another_stays_warm() {
    let mut manifests = Manifests::new(8, json!({"a": {}}));
    manifests.model["routing"] = json!({"forwarding": "Disabled"});
    let volumes = [(); 3].map(|()| tempdir().unwrap());
    let mut fleet = meet(&manifests, &volumes);
    // Each pool holds two prompts, so the first two go to the disk.
    for (daemon, base) in fleet.iter().zip([10, 20, 30]) {
        for (salt, seed) in [(SALT, 0), ("other", 1), (SALT, 2), ("other", 3)] {
            outcome(daemon, "a", salt, base + seed);
        }
    }
    for volume in &volumes {
        eventually("the writes", || (block_files(volume.path()) >= 6).then_some(()));
    }

    assert_eq!(forget(&fleet[1], salted(SALT)).ok()["replicas"], 3);
    for ((daemon, volume), base) in fleet.iter().zip(&volumes).zip([10, 20, 30]) {
        assert!(block_files(volume.path()) <= 6);
        assert_eq!([3, 1].map(|seed| outcome(daemon, "a", "other", base + seed).0), [48; 2]);
        assert_eq!([2, 0].map(|seed| outcome(daemon, "a", SALT, base + seed)), [cold(), cold()]);
    }

    forget(&fleet[0], salted("nobody")).refused(503, "is starting");

    // What was cached after the call passes to the peers like any other chain.
    fleet[0].signal(Signal::TERM);
    assert!(fleet[0].wait().success());
    assert!(fleet[0].logged("handed over")[0]["blocks"].as_u64() > Some(0));
    forget(&fleet[1], salted(SALT)).refused(503, "is down");

    // It missed that call, and comes back with its disk.
    let rejoined = join(&manifests, volumes[0].path(), &[fleet[1].admin_address.clone()]);
    assert_eq!((outcome(&rejoined, "a", SALT, 10), outcome(&rejoined, "a", "other", 11).0), (cold(), 48));
    assert_eq!(outcome(&rejoined, "a", SALT, 10).0, 48);
}

#[test]
fn a_forwarded_request_keeps_nothing_if_it_arrived_first_and_another_salt_is_not_confirmed() {
    let mut manifests = Manifests::new(60, json!({"a": {}}));
    let volumes = [(); 2].map(|()| tempdir().unwrap());
    let fleet = meet(&manifests, &volumes);
    let [holder, entry] = [&fleet[0], &fleet[1]];
    let body = merged(completion(&prompt(1, 128)), salted(SALT)).to_string();
    let mut early = entry.tenant("a").announce(COMPLETIONS, body.len());

    forget(entry, salted(SALT)).ok();
    assert_eq!(ask(holder, "a", &prompt(1, 96), salted(SALT)).1, holder.address);
    until_heard(entry, holder);
    early.write_all(body.as_bytes()).unwrap();
    assert_eq!(Response::read(early).headers["x-kvlodge-replica"], holder.address);
    assert_eq!(reuse(&ask(holder, "a", &prompt(1, 128), salted(SALT)).0), (96, "new"));

    until_heard(entry, holder);
    forget(entry, salted(SALT)).ok();
    assert_eq!(outcome(entry, "a", SALT, 1), cold());

    manifests.tenant("a")["salt"] = json!({"generation": 2});
    holder.edit(&manifests);
    forget(entry, salted(SALT)).refused(503, "another salt");
}

/// An address that hangs up on every caller, as a daemon does while it loads its model.
fn starting() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    address
}

/// Each lists those before it, and the first lists one that never gets past its start.
fn meet(manifests: &Manifests, volumes: &[TempDir]) -> Vec<Daemon> {
    let mut fleet: Vec<Daemon> = Vec::new();
    for volume in volumes {
        let mut peers: Vec<_> = fleet.iter().map(|daemon| daemon.admin_address.clone()).collect();
        if peers.is_empty() {
            peers.push(starting());
        }
        fleet.push(join(manifests, volume.path(), &peers));
    }
    let is_joined = |daemon: &Daemon| daemon.metric("kvlodge_peers", &[]) as usize == volumes.len() - 1;
    eventually("the replicas to meet", || fleet.iter().all(is_joined).then_some(()));
    fleet
}
