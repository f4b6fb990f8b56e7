//! Mixes tenants, adapters, hang-ups, edits, spill and killed replicas in pools that are too small, and checks the
//! promises throughout.

mod budgets;
mod cases;
mod clients;
mod fleet;
mod leaks;
mod policy;

use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::json;

use self::cases::Case;
use self::clients::{Outcome, Tally};
use self::fleet::{Fleet, ROUND};
use self::leaks::Memory;
use self::policy::Policy;
use crate::daemon::PATIENCE;
use crate::metrics::Metrics;
use crate::{Daemon, SMOL, model};

const CLIENTS: u64 = 8;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// [`soak_model`] with [`SMOL`].
pub fn soak(program: impl AsRef<Path>, duration: Duration) {
    soak_model(program, &model(SMOL), duration);
}

/// Runs for one round of upheavals, then for `duration`, and on until every kind of event has come. Prints its figures.
///
/// # Panics
///
/// On a wrong answer, a refusal without cause, a broken budget, a leaked block or growing memory.
pub fn soak_model(program: impl AsRef<Path>, model: &Path, duration: Duration) {
    let (program, policy) = (program.as_ref(), Policy::new(model));
    let cases = Case::answered(program, &policy, 8 + duration.as_secs().min(600) as u32 / 10);
    let mut fleet = Fleet::start(program, policy);
    // The first schema builds tables that stay, which is no leak.
    let schema = json!({"response_format": {"type": "json_object"}});
    fleet.steady.tenant(policy::TENANTS[0]).complete(&[5], schema);
    let (situation, mut memory) = (fleet.situation(), Memory::new(model, duration));
    let checks_between_upheavals = (duration.as_secs() / 10).clamp(2, 30);

    let (started, mut warm_since, mut upheavals) = (Instant::now(), None::<Instant>, 0);
    let tally = std::thread::scope(|scope| {
        let (situation, cases) = (&*situation, &cases);
        let clients = (0..CLIENTS).map(|seed| scope.spawn(move || clients::ask_until_over(situation, cases, seed)));
        let (clients, ending): (Vec<_>, _) = (clients.collect(), fleet::Ending(situation));
        while !clients.iter().any(|client| client.is_finished()) {
            warm_since = warm_since.or((upheavals == ROUND).then(Instant::now));
            let (elapsed, events) = (warm_since.map_or(Duration::ZERO, |since| since.elapsed()), events(&fleet.steady));
            memory.sample(&fleet.steady, elapsed);
            if elapsed > duration && events.iter().all(|(_, count)| *count > 0.0) {
                break;
            }
            assert!(elapsed < duration + PATIENCE, "the traffic causes only {events:?}");
            fleet.disturb(upheavals);
            upheavals += 1;
            for _ in 0..checks_between_upheavals {
                budgets::check(&fleet);
                std::thread::sleep(CHECK_INTERVAL);
            }
        }
        drop(ending);
        let mut all = Tally::new();
        for (outcome, count) in clients.into_iter().flat_map(|client| client.join().unwrap()) {
            *all.entry(outcome).or_default() += count;
        }
        all
    });

    let (seconds, checks) = (started.elapsed().as_secs(), upheavals * checks_between_upheavals);
    println!("{} in {seconds} s: {tally:?}", model.display());
    println!("{upheavals} upheavals in rounds of {ROUND}, and {checks} checks of both replicas' budgets");
    println!("On the steady replica: {:?}", events(&fleet.steady));
    assert!(tally.contains_key(&Outcome::Right));
    leaks::check_blocks(&mut fleet);
    memory.check(&fleet);
}

/// What the traffic must have caused, or the run would prove little.
fn events(daemon: &Daemon) -> [(&'static str, f64); 5] {
    let metrics = Metrics::of(daemon);
    [
        ("preemptions", metrics.sum("kvlodge_preemptions_total", &[])),
        ("evicted blocks", metrics.sum("kvlodge_evicted_blocks_total", &[])),
        ("blocks spilled", metrics.sum("kvlodge_spill_blocks_total", &[("outcome", "written")])),
        ("blocks read back", metrics.sum("kvlodge_spill_blocks_total", &[("outcome", "read")])),
        ("requests forwarded", metrics.sum("kvlodge_forwarded_requests_total", &[("outcome", "taken")])),
    ]
}
