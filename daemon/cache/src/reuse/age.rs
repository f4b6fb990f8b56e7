//! The time since a block's last use, in steps that widen with it, so that one scale serves all traffic.

use std::sync::LazyLock;
use std::time::Duration;

/// The shortest time that is told from none.
pub(super) const TICK: Duration = Duration::from_millis(1);
const STEPS_PER_DOUBLING: f64 = 3.0;
/// Enough to reach from a tick to a day.
pub(super) const AGES: usize = 80;

/// In seconds, with the end of the last step.
static STARTS: LazyLock<[f64; AGES + 1]> =
    LazyLock::new(|| std::array::from_fn(|age| TICK.as_secs_f64() * ((age as f64 / STEPS_PER_DOUBLING).exp2() - 1.0)));

/// How many times a tick must be doubled to give this time.
pub(super) fn doublings(time: Duration) -> f64 {
    (1.0 + time.div_duration_f64(TICK)).log2()
}

/// The step that a time falls in. The last one has no end.
pub(super) fn age_of(time: Duration) -> usize {
    STARTS[1..AGES].partition_point(|start| *start <= time.as_secs_f64())
}

pub(super) fn has_left(age: usize, time: Duration) -> bool {
    STARTS[age + 1] <= time.as_secs_f64()
}

/// In seconds.
pub(super) fn width(age: usize) -> f64 {
    STARTS[age + 1] - STARTS[age]
}

/// Reads a table that has a value for the start of each step, between those starts.
pub(super) fn interpolate(table: &[f64; AGES], time: Duration) -> f64 {
    let age = age_of(time);
    let Some(next) = table.get(age + 1) else { return table[age] };
    let part = (time.as_secs_f64() - STARTS[age]) / width(age);
    table[age] + part * (next - table[age])
}
