use std::time::Duration;

/// `KVLODGE_SOAK_SECONDS=1800 cargo test --release -p kvlodge --test http soak -- --nocapture` runs it for longer.
#[test]
#[cfg(target_os = "linux")]
fn mixed_load_and_edits_break_no_promise() {
    let seconds = std::env::var("KVLODGE_SOAK_SECONDS").map_or(5, |seconds| seconds.parse().unwrap());
    kvlodge_tests::soak(crate::PROGRAM, Duration::from_secs(seconds));
}
