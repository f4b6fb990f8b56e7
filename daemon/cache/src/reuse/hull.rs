//! Spending memory where it buys the most reuse.

/// One segment of a curve of gain against cost, to be bought whole and after the segments before it.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub cost: f64,
    pub gain: f64,
}

impl Segment {
    pub fn slope(&self) -> f64 {
        self.gain / self.cost
    }
}

/// Joins `(cost, gain)` steps into segments of falling slope: a poor step is worth it only for a rich one behind it.
pub(super) fn segments(steps: impl Iterator<Item = (f64, f64)>) -> Vec<Segment> {
    let mut hull: Vec<Segment> = Vec::new();
    for (mut cost, mut gain) in steps {
        while let Some(&before) = hull.last() {
            let is_steeper = before.gain * cost > gain * before.cost;
            if is_steeper {
                break;
            }
            cost += before.cost;
            gain += before.gain;
            hull.pop();
        }
        hull.push(Segment { cost, gain });
    }
    hull.retain(|segment| segment.gain > 0.0);
    hull
}
