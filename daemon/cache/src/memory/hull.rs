//! Spending memory where it buys the most reuse.

/// One stretch of a curve of gain against cost, to be bought whole and after the stretches before it.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    /// The index of the last step that it includes.
    pub last_step: usize,
    pub cost: f64,
    pub gain: f64,
}

impl Stretch {
    pub fn yield_rate(&self) -> f64 {
        self.gain / self.cost
    }
}

/// Joins `(cost, gain)` steps into stretches of falling yield: a poor step is worth it only for a rich one behind it.
pub(super) fn stretches(steps: impl Iterator<Item = (f64, f64)>) -> Vec<Stretch> {
    let mut hull: Vec<Stretch> = Vec::new();
    for (last_step, (mut cost, mut gain)) in steps.enumerate() {
        while let Some(before) = hull.pop_if(|before| before.gain * cost <= gain * before.cost) {
            cost += before.cost;
            gain += before.gain;
        }
        hull.push(Stretch { last_step, cost, gain });
    }
    hull.retain(|stretch| stretch.gain > 0.0);
    hull
}
