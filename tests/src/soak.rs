//! Mixes tenants, adapters, hang-ups and policy edits in a pool that is too small, and checks the promises throughout.

use std::path::Path;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::{BLOCK_BYTES, Daemon, Manifests, SMOL, completion, eventually, merged, model, prompt, write_adapter};

const TENANTS: [&str; 3] = ["first", "second", "third"];
const CLIENTS: u64 = 6;
const POOL_BLOCKS: u64 = 14;
/// The least holds the largest case.
const LIMIT_BLOCKS: [u64; 3] = [4, 6, 10];
const ALLOWED_GROWTH_KIB: u64 = 16 << 10;
/// What a daemon may hold besides its weights and pool.
const WORKING_BYTES: u64 = 250 << 20;
const COMPLETIONS: &str = "/v1/completions";

struct Case {
    body: Value,
    /// The choices, log-probabilities included, that it gets cold and alone.
    expected: Value,
}

/// Prints its figures.
///
/// # Panics
///
/// On a wrong answer, a broken budget, a leaked block or growing memory.
pub fn soak(program: impl AsRef<Path>, duration: Duration) {
    let adapter = tempfile::tempdir().unwrap();
    write_adapter(adapter.path(), &model(SMOL), 1, None);
    let terms = json!({"adapters": ["*"], "memory": {"guaranteed": 2 * BLOCK_BYTES}});
    let mut manifests = Manifests::new(POOL_BLOCKS, Value::from_iter(TENANTS.map(|name| (name, terms.clone()))));
    manifests.model["adapters"] = json!([{"name": "tuned", "source": {"path": adapter.path()}}]);
    manifests.policy["sharedPrefixes"] = json!([{"name": "greeting", "text": "Hello"}]);
    let daemon = Daemon::start(program, &manifests);
    let cases: Vec<_> = (0..6 + duration.as_secs().min(600) as u32 / 10).map(|number| case(&daemon, number)).collect();

    let (started, mut random) = (Instant::now(), StdRng::seed_from_u64(0));
    let (mut edits, mut settled_kib) = (0, None);
    let answers: usize = std::thread::scope(|scope| {
        let (daemon, cases) = (&daemon, &cases);
        let clients = (1..=CLIENTS).map(|seed| scope.spawn(move || ask(daemon, cases, seed, started + duration)));
        let clients: Vec<_> = clients.collect();
        while started.elapsed() < duration {
            edits += 1;
            edit(&mut manifests, edits, &mut random);
            daemon.edit(&manifests);
            for _ in 0..10 {
                check_budgets(&daemon.cache());
                std::thread::sleep(Duration::from_millis(100));
            }
            settled_kib = settled_kib.or_else(|| (started.elapsed() > duration / 4).then(|| resident_kib(daemon)));
        }
        clients.into_iter().map(|client| client.join().unwrap()).sum()
    });

    for name in TENANTS {
        manifests.tenant(name)["salt"] = json!({"generation": edits + 1});
    }
    manifests.policy["sharedPrefixes"] = json!([]);
    daemon.edit(&manifests);
    eventually("every block to be free", || (daemon.cache()["free_bytes"] == POOL_BLOCKS * BLOCK_BYTES).then_some(()));
    let (before, after) = (settled_kib.unwrap(), resident_kib(&daemon));
    let hang_ups = daemon.logged("request").iter().filter(|line| line["status"] == 499).count();
    let [preemptions, evicted] =
        ["kvlodge_preemptions_total", "kvlodge_evicted_blocks_total"].map(|name| daemon.metric(name, &[]));
    println!(
        "{answers} right answers, {hang_ups} hang-ups, {edits} edits, {preemptions} preemptions, {evicted} evicted \
         blocks; resident {before} KiB after a quarter of the time, and {after} KiB at the end"
    );
    let weights = model(SMOL).join("model.safetensors").metadata().unwrap().len();
    assert!(after << 10 < weights + POOL_BLOCKS * BLOCK_BYTES + WORKING_BYTES);
    assert!(answers > 0 && after < before + ALLOWED_GROWTH_KIB);
}

/// Cases share beginnings that end inside a block, and outgrow their prompt's last block.
fn case(daemon: &Daemon, number: u32) -> Case {
    let tokens = [prompt(number % 3, 10 + 16 * (number % 3)), prompt(100 + number, 3 + number % 4)].concat();
    let model = ["smol", "tuned"][number as usize % 2];
    let body = merged(completion(&tokens), json!({"model": model, "max_tokens": 5, "logprobs": 1}));
    let cold = merged(body.clone(), json!({"cache_salt": format!("case {number}")}));
    Case { body, expected: daemon.tenant(TENANTS[0]).post(COMPLETIONS, cold).ok()["choices"].take() }
}

/// Gives the number of answers that it checked.
fn ask(daemon: &Daemon, cases: &[Case], seed: u64, until: Instant) -> usize {
    let (mut random, mut answers) = (StdRng::seed_from_u64(seed), 0);
    while Instant::now() < until {
        let (client, case) = (daemon.tenant(TENANTS.choose(&mut random).unwrap()), cases.choose(&mut random).unwrap());
        let body = merged(case.body.clone(), json!({"cache_salt": random.random_bool(0.2).then_some("a user")}));
        if random.random_bool(0.2) {
            let unfinished = merged(body, json!({"model": "smol", "max_tokens": 16}));
            client.stream(COMPLETIONS, unfinished).take(random.random_range(0..3)).for_each(drop);
            continue;
        }
        let response = client.post(COMPLETIONS, body);
        if response.status == 503 {
            response.refused(503, "the adapter `tuned` is loading");
        } else {
            assert_eq!(response.ok()["choices"], case.expected, "for {}", case.body);
            answers += 1;
        }
    }
    answers
}

/// Each gives the settings a value that they have not had, so that [`Daemon::edit`] sees it arrive.
fn edit(manifests: &mut Manifests, number: u64, random: &mut StdRng) {
    let name = TENANTS.choose(random).unwrap();
    match number % 4 {
        0 => manifests.model["adapters"][0]["generation"] = number.into(),
        1 => {
            manifests.tenant(name)["memory"]["limit"] =
                (LIMIT_BLOCKS.choose(random).unwrap() * BLOCK_BYTES + number).into()
        }
        2 => manifests.tenant(name)["salt"] = json!({"generation": number}),
        _ => manifests.tenant(name)["ttl"] = format!("{}ms", 500 + number).into(),
    }
}

fn check_budgets(report: &Value) {
    let bytes = |of: &Value, field: &str| of[field].as_u64().unwrap();
    let mut accounted = bytes(report, "free_bytes") + bytes(report, "pinned_bytes");
    for tenant in report["tenants"].as_array().unwrap() {
        let (running, retained) = (bytes(tenant, "running_bytes"), bytes(tenant, "retained_bytes"));
        // Only requests from before a limit was lowered may hold more.
        assert!(retained == 0 || running + retained <= bytes(tenant, "limit_bytes"), "{tenant}");
        assert_eq!(tenant["guarantee_breaches"], 0, "{tenant}");
        accounted += running + retained;
    }
    assert_eq!(accounted, bytes(report, "pool_bytes"), "{report}");
}

fn resident_kib(daemon: &Daemon) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}
