//! Chooses a number of replicas from cache pressure and queues. No clock and no I/O: time is an argument.

#[cfg(test)]
mod tests;

use kvlodge_crds::resources::{AutoscalerStatus, ScaleUp, Signal};

/// Waiting requests a replica that count as a queue.
const QUEUE: f64 = 1.0;
/// Seconds for which a queue must stand, unless the pressure window is shorter.
const STANDING: i64 = 30;
/// Seconds between the steps down to a count that was set by hand.
const GENTLE_STEP: i64 = 30;
/// One replica fewer must leave pressure under this part of the target.
const HEADROOM: f64 = 0.9;
/// The part of its expected relief that a scale-up must give.
const RELIEF: f64 = 0.25;
/// Load this many times that of a scale-up that relieved nothing is new demand.
const NEW_DEMAND: f64 = 1.25;
/// After a scale-down had to be undone, load must fall to this part of what it was before another is tried.
const LIGHTER: f64 = 0.7;

/// Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Goal {
    pub min: i32,
    pub max: i32,
    pub target: f64,
    pub down_delay: i64,
    pub window: i64,
}

/// One readable, ready replica.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub pressure: f64,
    /// Requests that wait for something other than their tenant's own limit.
    pub waiting: f64,
    pub running: f64,
    pub uptime: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Hold,
    /// Load is too high, and more replicas are not the answer or not allowed.
    Decline(&'static str),
    Scale {
        to: i32,
        why: String,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Autoscaler {
    /// The part that outlives the operator. Losing the rest only delays a decision.
    pub status: AutoscalerStatus,
    queue_since: Option<i64>,
    /// Since when one replica fewer would have done, and the highest load since.
    spare: Option<(i64, Load)>,
    last_down: Option<ScaleDown>,
    /// When the last scale-up was last seen to have relieved nothing.
    no_relief_at: Option<i64>,
}

/// Means over the replicas.
#[derive(Clone, Copy, Debug, Default)]
struct Load {
    pressure: f64,
    waiting: f64,
    running: f64,
}

#[derive(Clone, Copy, Debug)]
struct ScaleDown {
    time: i64,
    from: i32,
    load: Load,
    /// What soon brought the replica back.
    undone_by: Option<Signal>,
}

impl ScaleDown {
    /// Whether this step had to be undone, and the load has not fallen enough since.
    fn would_fail_again(&self, current: i32, load: Load) -> bool {
        let (each_now, each_then) = match self.undone_by {
            Some(Signal::Pressure) => (load.pressure, self.load.pressure),
            Some(Signal::Queue) => (load.running, self.load.running),
            None => return false,
        };
        let is_as_heavy = each_now * f64::from(current) > LIGHTER * each_then * f64::from(self.from);
        self.from >= current && is_as_heavy
    }
}

impl Autoscaler {
    pub fn resume(status: AutoscalerStatus) -> Self {
        Self { status, ..Self::default() }
    }

    /// Of the `current` replicas, `stuck` find no node or cannot start.
    pub fn decide(&mut self, goal: &Goal, current: i32, stuck: i32, samples: &[Sample], now: i64) -> Decision {
        if current < goal.min {
            return self.scale(goal.min, format!("minReplicas is {}", goal.min), now);
        }
        if current > goal.max {
            return self.step_down(current, &format!("maxReplicas is {}", goal.max), now);
        }
        if samples.is_empty() {
            self.queue_since = None;
            self.spare = None;
            return Decision::Hold;
        }
        let mean = |of: fn(&Sample) -> f64| samples.iter().map(of).sum::<f64>() / samples.len() as f64;
        let load = Load { pressure: mean(|s| s.pressure), waiting: mean(|s| s.waiting), running: mean(|s| s.running) };
        self.queue_since = (load.waiting >= QUEUE).then(|| self.queue_since.unwrap_or(now));
        let has_queue = self.queue_since.is_some_and(|since| now - since >= STANDING.min(goal.window));
        let has_pressure = load.pressure > goal.target;
        if has_pressure || has_queue {
            self.spare = None;
            let mut decision = Decision::Hold;
            if has_pressure {
                decision = self.consider_up(Signal::Pressure, goal, current, samples, load, now);
            }
            let has_scaled = matches!(decision, Decision::Scale { .. });
            if has_queue && !has_scaled {
                decision = self.consider_up(Signal::Queue, goal, current, samples, load, now);
            }
            return decision;
        }
        let started = current - stuck;
        let is_settled = samples.len() >= started as usize && samples.iter().all(|s| s.uptime >= goal.window);
        if is_settled && load.waiting < QUEUE {
            self.status.last_scale_up = None;
        }
        if stuck > 0 {
            return self.consider_dropping_stuck(goal, current, stuck, is_settled, load, now);
        }
        self.consider_down(goal, current, is_settled, load, now)
    }

    /// One replica fewer, unless the last change was too recent.
    pub fn step_down(&mut self, current: i32, why: &str, now: i64) -> Decision {
        if self.since_last(now) < GENTLE_STEP {
            return Decision::Hold;
        }
        self.scale(current - 1, why.into(), now)
    }

    fn consider_up(
        &mut self,
        signal: Signal,
        goal: &Goal,
        current: i32,
        samples: &[Sample],
        load: Load,
        now: i64,
    ) -> Decision {
        let (value, needed, settling) = match signal {
            // Traffic takes a while to move to a new replica, and only then starts to leave the others' windows.
            Signal::Pressure => (load.pressure, load.pressure / goal.target, goal.window * 3 / 2),
            Signal::Queue => (load.waiting, 1.0 + load.waiting / load.running.max(1.0), 2 * STANDING.min(goal.window)),
        };
        // Replicas that are still starting already answer the load that the others show.
        let wanted = (needed * samples.len().min(current as usize) as f64).ceil() as i32;
        let waited = self.since_last(now);
        if let Some(last) = &mut self.status.last_scale_up {
            // A prompt scale-up saw its signal still rising, and is judged against the height that it reached.
            let no_new_replica_serves = samples.len() <= last.replicas as usize;
            if last.signal == signal && no_new_replica_serves && waited < settling {
                last.value = last.value.max(value);
            }
            let has_settled = samples.len() >= current as usize && samples.iter().all(|s| s.uptime >= settling);
            if waited < settling || !has_settled {
                return Decision::Hold;
            }
            let expected = 1.0 - f64::from(last.replicas) / f64::from(current);
            let unchanged = last.value * (1.0 - RELIEF * expected)..last.value * NEW_DEMAND;
            if last.signal == signal && unchanged.contains(&value) {
                self.no_relief_at = Some(now);
                return Decision::Decline("the last scale-up relieved nothing, so it is not repeated");
            }
            // Load that is ebbing is no late relief.
            if value < last.value && self.no_relief_at.is_some_and(|then| now - then < settling) {
                return Decision::Hold;
            }
        }
        if current == goal.max {
            return Decision::Decline("more replicas are needed than maxReplicas allows");
        }
        if wanted <= current {
            return Decision::Hold;
        }
        if let Some(scale_down) = &mut self.last_down {
            let is_recent = now - scale_down.time <= 2 * goal.window + STANDING;
            if is_recent {
                scale_down.undone_by = Some(signal);
            }
        }
        self.status.last_scale_up = Some(ScaleUp { signal, value, replicas: current });
        let why = match signal {
            Signal::Pressure => format!("cache pressure is {value:.2}, above the target of {}", goal.target),
            Signal::Queue => format!("a queue of {value:.1} requests a replica stands"),
        };
        let at_most_double = wanted.min(current.saturating_mul(2));
        self.scale(at_most_double.min(goal.max), why, now)
    }

    fn consider_down(&mut self, goal: &Goal, current: i32, is_settled: bool, load: Load, now: i64) -> Decision {
        let after = load.pressure * f64::from(current) / f64::from(current - 1).max(1.0);
        let failed_before = self.last_down.is_some_and(|scale_down| scale_down.would_fail_again(current, load));
        let fits = after <= HEADROOM * goal.target && load.waiting < QUEUE;
        if current == goal.min || !is_settled || !fits || failed_before {
            self.spare = None;
            return Decision::Hold;
        }
        let (since, peak) = self.spare.get_or_insert((now, load));
        peak.pressure = peak.pressure.max(load.pressure);
        peak.running = peak.running.max(load.running);
        if now - *since < goal.down_delay {
            return Decision::Hold;
        }
        self.last_down = Some(ScaleDown { time: now, from: current, load: *peak, undone_by: None });
        let pressure = load.pressure;
        let target = goal.target;
        let why = format!("cache pressure is {pressure:.2}, and would be {after:.2}, under the target of {target}");
        self.scale(current - 1, why, now)
    }

    /// Stuck replicas hold no cache, so they go together once the others have been enough.
    fn consider_dropping_stuck(
        &mut self,
        goal: &Goal,
        current: i32,
        stuck: i32,
        is_settled: bool,
        load: Load,
        now: i64,
    ) -> Decision {
        let fits = load.pressure <= HEADROOM * goal.target && load.waiting < QUEUE;
        if current == goal.min || !is_settled || !fits {
            self.spare = None;
            return Decision::Hold;
        }
        let (since, _) = self.spare.get_or_insert((now, load));
        if now - *since < goal.down_delay {
            return Decision::Hold;
        }
        let why = format!("{stuck} cannot start, and cache pressure is {:.2} without them", load.pressure);
        self.scale((current - stuck).max(goal.min), why, now)
    }

    fn scale(&mut self, to: i32, why: String, now: i64) -> Decision {
        self.status.last_scale_time = Some(now);
        self.queue_since = None;
        self.spare = None;
        Decision::Scale { to, why }
    }

    fn since_last(&self, now: i64) -> i64 {
        self.status.last_scale_time.map_or(i64::MAX, |then| now.saturating_sub(then))
    }
}
