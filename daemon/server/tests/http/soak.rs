//! `KVLODGE_SOAK_SECONDS` makes a soak longer, and `KVLODGE_SOAK_PROGRAM` names another build to run.

use std::time::Duration;

use crate::capped::SMALL_MODEL;

fn program() -> String {
    std::env::var("KVLODGE_SOAK_PROGRAM").unwrap_or_else(|_| crate::PROGRAM.into())
}

fn duration() -> Duration {
    Duration::from_secs(std::env::var("KVLODGE_SOAK_SECONDS").map_or(5, |seconds| seconds.parse().unwrap()))
}

#[test]
fn the_real_model_keeps_its_promises() {
    kvlodge_tests::soak(program(), duration());
}

/// It takes many more requests in the same time, so rare races and small leaks show sooner.
#[test]
fn a_small_model_keeps_its_promises() {
    kvlodge_tests::soak_model(program(), &SMALL_MODEL, duration());
}
