//! The rule against simulated fleets, with start-up time, a pressure window and noise.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

const GOAL: Goal = Goal { min: 1, max: 16, target: 0.8, down_delay: 300, window: 300 };
const TICK: i64 = 5;
const START_UP: i64 = 120;
const NOISE: f64 = 0.07;
const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

#[derive(Default)]
struct History {
    /// Each change: when, from and to.
    changes: Vec<(i64, i32, i32)>,
    seconds_over_pool: i64,
    replica_seconds: i64,
    last: i32,
}

impl History {
    /// Scale-downs that were undone within half an hour.
    fn flaps(&self) -> usize {
        let is_flap = |pair: &&[(i64, i32, i32)]| {
            pair[0].2 < pair[0].1 && pair[1].2 > pair[1].1 && pair[1].0 - pair[0].0 < HOUR / 2
        };
        self.changes.windows(2).filter(is_flap).count()
    }
}

/// `demand` gives each replica's true load from the time and the number that serve.
fn simulate(seconds: i64, seed: u64, demand: impl Fn(i64, f64) -> Sample) -> History {
    let mut random = StdRng::seed_from_u64(seed);
    let mut autoscaler = Autoscaler::default();
    let mut history = History::default();
    // When each replica starts to serve, and the pressure that its window shows.
    let mut fleet = vec![(-HOUR, 0.0)];
    for now in (0..seconds).step_by(TICK as usize) {
        let truth = demand(now, fleet.iter().filter(|(start, _)| *start <= now).count() as f64);
        let serving = fleet.iter_mut().filter(|(start, _)| *start <= now);
        let samples = serving.map(|(start, shown)| {
            *shown += (truth.pressure - *shown) * (3 * TICK) as f64 / GOAL.window as f64;
            Sample { pressure: *shown * random.random_range(1.0 - NOISE..1.0 + NOISE), uptime: now - *start, ..truth }
        });
        let samples = samples.collect::<Vec<_>>();
        let current = fleet.len() as i32;
        if let Decision::Scale { to, .. } = autoscaler.decide(&GOAL, current, 0, &samples, now) {
            assert!(to >= current - 1 && (GOAL.min..=GOAL.max).contains(&to), "{current} to {to} with seed {seed}");
            history.changes.push((now, current, to));
            fleet.resize(to as usize, (now + START_UP, 0.0));
        }
        history.seconds_over_pool += TICK * i64::from(truth.pressure > 1.0);
        history.replica_seconds += TICK * fleet.len() as i64;
    }
    History { last: fleet.len() as i32, ..history }
}

fn pressure(pressure: f64) -> Sample {
    Sample { pressure, uptime: HOUR, ..Sample::default() }
}

#[test]
fn follows_days_of_load_without_flapping() {
    for seed in 0..4 {
        let pools = |now: i64| 3.2 - 3.0 * (now as f64 / DAY as f64 * std::f64::consts::TAU).cos();
        let history = simulate(3 * DAY, seed, |now, replicas| pressure(pools(now) / replicas));
        assert_eq!(history.flaps(), 0, "seed {seed}: {:?}", history.changes);
        assert!(history.changes.len() <= 3 * 18, "seed {seed}: {:?}", history.changes);
        assert_eq!((history.seconds_over_pool, history.last), (0, 1), "seed {seed}: {:?}", history.changes);
        assert!(history.replica_seconds < 6 * 3 * DAY, "a mean of 4 replicas would be just enough");
    }
}

#[test]
fn steady_load_at_any_level_settles() {
    for tenths in 1..100 {
        let history = simulate(3 * HOUR, tenths, |_, replicas| pressure(tenths as f64 / 10.0 / replicas));
        // A level within the noise of the target may cross it at any time, but then stays up.
        let is_borderline = |from: i32| tenths as f64 / 10.0 / f64::from(from) * (1.0 + NOISE) > GOAL.target;
        let mut late = history.changes.iter().filter(|change| change.0 >= HOUR);
        assert!(late.all(|&(_, from, to)| to > from && is_borderline(from)), "at {tenths}: {:?}", history.changes);
        assert!(tenths as f64 / 10.0 / f64::from(history.last) <= GOAL.target, "at {tenths}: {:?}", history.changes);
    }
}

#[test]
fn a_scale_up_that_relieves_nothing_is_not_repeated() {
    let history = simulate(DAY, 0, |now, _| pressure(if now < DAY / 2 { 0.9 } else { 0.0 }));
    assert_eq!(history.changes.iter().map(|change| change.2).collect::<Vec<_>>(), [2, 1]);
    let history = simulate(DAY, 0, |now, _| pressure(if now < DAY / 2 { 3.0 } else { 0.0 }));
    assert!(history.changes.iter().all(|change| change.2 <= 4), "{:?}", history.changes);
}

#[test]
fn a_scale_down_that_had_to_be_undone_is_not_tried_again_under_the_same_load() {
    let cliff = simulate(DAY, 0, |_, replicas| pressure(if replicas < 2.0 { 1.2 } else { 0.2 }));
    assert_eq!((cliff.flaps(), cliff.last), (1, 2), "{:?}", cliff.changes);

    let busy = |now, replicas: f64| {
        let each = if now < DAY { 20.0 / replicas } else { 0.0 };
        Sample { running: each.min(8.0), waiting: (each - 8.0).max(0.0), ..pressure(0.1) }
    };
    let compute_bound = simulate(DAY + HOUR, 0, busy);
    assert_eq!((compute_bound.flaps(), compute_bound.last), (1, 1), "{:?}", compute_bound.changes);
    assert!(compute_bound.changes[0].0 <= STANDING, "a standing queue is answered promptly");
}

#[test]
fn a_short_burst_is_no_standing_queue() {
    let burst = |now, _| Sample { waiting: if now % 60 < 20 { 50.0 } else { 0.0 }, ..pressure(0.1) };
    assert_eq!(simulate(HOUR, 0, burst).changes, []);
}

#[test]
fn an_unreadable_or_new_replica_never_causes_a_scale_down() {
    let scales_down = |samples: &[Sample]| {
        let mut autoscaler = Autoscaler::default();
        (0..HOUR).any(|now| autoscaler.decide(&GOAL, 2, 0, samples, now) != Decision::Hold)
    };
    assert!(scales_down(&[pressure(0.0), pressure(0.0)]));
    assert!(!scales_down(&[pressure(0.0)]));
    assert!(!scales_down(&[]));
    assert!(!scales_down(&[pressure(0.0), Sample { uptime: 10, ..pressure(0.0) }]));
}

#[test]
fn a_lowered_maximum_is_reached_one_step_at_a_time() {
    let mut autoscaler = Autoscaler::default();
    let goal = Goal { max: 2, ..GOAL };
    assert!(matches!(autoscaler.decide(&goal, 5, 0, &[], 0), Decision::Scale { to: 4, .. }));
    assert_eq!(autoscaler.decide(&goal, 4, 0, &[], GENTLE_STEP - 1), Decision::Hold);
    assert!(matches!(autoscaler.decide(&goal, 4, 0, &[], GENTLE_STEP), Decision::Scale { to: 3, .. }));
}

#[test]
fn replicas_that_cannot_start_go_once_the_others_have_been_enough() {
    let first_step = |goal: Goal, samples: &[Sample]| {
        let mut autoscaler = Autoscaler::default();
        (0..HOUR).find_map(|now| match autoscaler.decide(&goal, 4, 2, samples, now) {
            Decision::Scale { to, .. } => Some((now, to)),
            _ => None,
        })
    };
    assert_eq!(first_step(GOAL, &[pressure(0.7); 2]), Some((GOAL.down_delay, 2)));
    assert_eq!(first_step(Goal { min: 3, ..GOAL }, &[pressure(0.0); 2]), Some((GOAL.down_delay, 3)));
    assert_eq!(first_step(GOAL, &[pressure(0.9); 2]), None, "while they are needed, they ask for a node");
    assert_eq!(first_step(GOAL, &[pressure(0.0)]), None, "one of the others is unreadable");
}
