//! How a daemon's processor time grows with its tenants and with a prompt's length. Linux only.

use std::path::Path;
use std::time::Duration;

use kvlodge_tests::{Daemon, Manifests, Response, Signal, completion, eventually, merged, prompt};
use serde_json::{Value, json};

const PROGRAM: &str = env!("CARGO_BIN_EXE_kvlodge");
const COMPLETIONS: &str = "/v1/completions";
/// A hundred of the ticks that the system counts in.
const LEAST_TIME: Duration = Duration::from_secs(1);

type Column = Vec<(&'static str, f64)>;

/// The daemon's milliseconds for each call of `work`, which gets the number of the call.
fn cost(daemon: &Daemon, mut work: impl FnMut(u32)) -> f64 {
    let (before, mut calls) = (daemon.processor_time(), 0);
    while daemon.processor_time() - before < LEAST_TIME {
        work(calls);
        calls += 1;
    }
    (daemon.processor_time() - before).as_secs_f64() * 1e3 / f64::from(calls)
}

/// A second thread would add the time that it spins.
fn start(manifests: &Manifests) -> Daemon {
    Daemon::start_with(PROGRAM, manifests, &["--threads", "1"])
}

fn tenants(small_model: &Path, count: u32) -> Column {
    let names: Vec<_> = (0..count).map(|number| format!("tenant-{number}")).collect();
    let mut manifests =
        Manifests::of_model(small_model, 8192, Value::from_iter(names.iter().map(|name| (name, json!({})))));
    let daemon = start(&manifests);
    let (clients, tokens): (Vec<_>, _) = (names.iter().map(|name| daemon.tenant(name)).collect(), prompt(1, 24));
    let edit = cost(&daemon, |call| {
        manifests.tenant(&names[0])["ttl"] = format!("{}h", call + 1).into();
        daemon.save(&manifests);
        eventually("the edit", || (daemon.logged("serving").len() > call as usize + 1).then_some(()));
    });
    clients.iter().for_each(|client| _ = client.complete(&tokens, json!({})));
    let in_turn = cost(&daemon, |call| _ = clients[(call % count) as usize].complete(&tokens, json!({})));
    let resident = daemon.resident_kib() as f64 / 1024.0;
    let body = merged(completion(&tokens), json!({"max_tokens": 4})).to_string();
    let at_once = cost(&daemon, |_| {
        // Stopped, so that all requests are there when it looks.
        daemon.signal(Signal::STOP);
        let requests: Vec<_> = clients.iter().map(|client| client.begin(COMPLETIONS, &body)).collect();
        daemon.signal(Signal::CONT);
        requests.into_iter().for_each(|request| _ = Response::read(request).ok());
    });
    let page = |path| cost(&daemon, |_| assert_eq!(daemon.admin().get(path).status, 200));
    vec![
        ("a warm request for 1 token, tenants in turn", in_turn),
        ("a warm request for 4 tokens, all at once", at_once / f64::from(count)),
        ("a policy edit", edit),
        ("GET /metrics", page("/metrics")),
        ("GET /cache", page("/cache")),
        ("resident MiB", resident),
    ]
}

fn prompts(small_model: &Path, len: u32) -> Column {
    let tenants = json!({"a": {}});
    let (real, small) =
        (start(&Manifests::new(512, tenants.clone())), start(&Manifests::of_model(small_model, 512, tenants)));
    let ask = |daemon: &Daemon, seed| _ = daemon.tenant("a").complete(&prompt(seed, len), json!({}));
    let cold = cost(&real, |call| ask(&real, call));
    ask(&real, 0);
    let warm = cost(&real, |_| ask(&real, 0));
    ask(&small, 0);
    let text = small.tenant("a").post("/detokenize", json!({"tokens": prompt(1, len)})).ok();
    // Each salt has its own memory of what was tokenized.
    let tokenize = |salt: u32| {
        small.tenant("a").post("/tokenize", merged(text.clone(), json!({"cache_salt": salt.to_string()}))).ok()
    };
    vec![
        ("first token, cold", cold),
        ("first token, warm", warm),
        ("first token, warm, small model", cost(&small, |_| ask(&small, 0))),
        ("tokenizing new text", cost(&small, |call| _ = tokenize(call))),
        ("tokenizing known text", cost(&small, |_| _ = tokenize(0))),
    ]
}

fn compare(what: &str, sizes: [u32; 2], measure: impl Fn(u32) -> Column) {
    println!("{:<46} {:>9} {:>9} {:>6}", format!("Processor ms, by {what}"), sizes[0], sizes[1], "ratio");
    let [smaller, larger] = sizes.map(measure);
    for ((case, smaller), (_, larger)) in smaller.into_iter().zip(larger) {
        println!("{case:<46} {smaller:>9.2} {larger:>9.2} {:>6.1}", larger / smaller);
    }
}

fn main() {
    let small_model = tempfile::tempdir().unwrap();
    kvlodge_tests::write_small_model(small_model.path());
    kvlodge_tests::allow_many_connections();
    compare("tenants", [200, 2000], |count| tenants(small_model.path(), count));
    compare("prompt tokens", [800, 8000], |len| prompts(small_model.path(), len));
}
