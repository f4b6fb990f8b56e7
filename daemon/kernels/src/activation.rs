//! Gates, and the cap on logits.

use std::f32::consts::LOG2_E;

use crate::packing::GROUP;
use crate::vector::Vector;

/// Keeps the exponential finite. A gate is shut long before.
const LEAST_GATE: f32 = -40.0;

/// How a gate and the value `up` that it gates become one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) * up`.
    Silu,
    /// `gelu(gate) * up`, in the approximation by `tanh`.
    Gelu,
    /// `g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)`, where `g = min(gate, limit)`.
    Clamped { alpha: f32, limit: f32 },
    /// `max(gate, 0) * up`, where both are the same value.
    SquaredRelu,
}

impl Activation {
    /// Whether a product gives ups beside its gates.
    #[inline(always)]
    pub fn has_own_ups(self) -> bool {
        !matches!(self, Self::SquaredRelu)
    }

    #[inline(always)]
    pub(crate) fn apply<S: Vector>(self, s: S, gates: &[f32; GROUP], ups: &[f32; GROUP]) -> [f32; GROUP] {
        match self {
            Self::Silu => gate(s, gates, ups),
            Self::Gelu => {
                let mut gated = gelu_as_gate(s, gates);
                for at in (0..GROUP).step_by(S::LANES) {
                    let product = s.mul(s.load(&gated[at..]), s.load(&ups[at..]));
                    s.store(&mut gated[at..], product);
                }
                gated
            }
            Self::Clamped { alpha, limit } => clamped_as_gate(s, gates, ups, alpha, limit),
            Self::SquaredRelu => rectified_gate(s, gates, ups),
        }
    }
}

#[inline(always)]
fn gate<S: Vector>(s: S, gates: &[f32; GROUP], ups: &[f32; GROUP]) -> [f32; GROUP] {
    let mut gated = [0.0; GROUP];
    for at in (0..GROUP).step_by(S::LANES) {
        let gate = s.max(s.splat(LEAST_GATE), s.load(&gates[at..]));
        let divisor = s.add(s.splat(1.0), s.exp2(s.mul(gate, s.splat(-LOG2_E))));
        s.store(&mut gated[at..], s.div(s.mul(gate, s.load(&ups[at..])), divisor));
    }
    gated
}

#[inline(always)]
pub(crate) fn sigmoid<S: Vector>(s: S, gates: &[f32; GROUP]) -> [f32; GROUP] {
    let (mut sigmoids, one) = ([0.0; GROUP], s.splat(1.0));
    for at in (0..GROUP).step_by(S::LANES) {
        let exponent = s.mul(s.max(s.splat(LEAST_GATE), s.load(&gates[at..])), s.splat(-LOG2_E));
        s.store(&mut sigmoids[at..], s.div(one, s.add(one, s.exp2(exponent))));
    }
    sigmoids
}

#[inline(always)]
fn rectified_gate<S: Vector>(s: S, gates: &[f32; GROUP], ups: &[f32; GROUP]) -> [f32; GROUP] {
    let mut gated = [0.0; GROUP];
    for at in (0..GROUP).step_by(S::LANES) {
        s.store(&mut gated[at..], s.mul(s.max(s.splat(0.0), s.load(&gates[at..])), s.load(&ups[at..])));
    }
    gated
}

/// `gelu(x) = x · sigmoid(kx) = silu(kx) / k`, where `k = √(8/π) · (1 + 0.044715x²)`.
#[inline(always)]
pub(crate) fn gelu_as_gate<S: Vector>(s: S, values: &[f32; GROUP]) -> [f32; GROUP] {
    let (mut gates, mut ups) = ([0.0; GROUP], [0.0; GROUP]);
    for at in (0..GROUP).step_by(S::LANES) {
        let x = s.load(&values[at..]);
        let k = s.mul(s.splat(1.595_769), s.mul_add(s.mul(x, x), s.splat(0.044715), s.splat(1.0)));
        s.store(&mut gates[at..], s.mul(k, x));
        s.store(&mut ups[at..], s.div(s.splat(1.0), k));
    }
    gate(s, &gates, &ups)
}

/// `g · sigmoid(αg) = silu(αg) / α`.
#[inline(always)]
fn clamped_as_gate<S: Vector>(s: S, gates: &[f32; GROUP], ups: &[f32; GROUP], alpha: f32, limit: f32) -> [f32; GROUP] {
    let (mut scaled_gates, mut scaled_ups) = ([0.0; GROUP], [0.0; GROUP]);
    for at in (0..GROUP).step_by(S::LANES) {
        let up = s.max(s.splat(-limit), at_most(s, limit, s.load(&ups[at..])));
        s.store(&mut scaled_gates[at..], s.mul(at_most(s, limit, s.load(&gates[at..])), s.splat(alpha)));
        s.store(&mut scaled_ups[at..], s.mul(s.add(up, s.splat(1.0)), s.splat(alpha.recip())));
    }
    gate(s, &scaled_gates, &scaled_ups)
}

/// `cap · tanh(x / cap) = cap - 2 cap / (1 + exp(2x / cap))`.
#[inline(always)]
pub(crate) fn soft_cap<S: Vector>(s: S, x: S::V, cap: f32) -> S::V {
    /// Keeps the exponential finite. The result is the cap long before.
    const LARGEST_EXPONENT: f32 = 60.0;
    let exponent = at_most(s, LARGEST_EXPONENT, s.mul(x, s.splat(2.0 * LOG2_E / cap)));
    s.sub(s.splat(cap), s.div(s.splat(2.0 * cap), s.add(s.splat(1.0), s.exp2(exponent))))
}

#[inline(always)]
fn at_most<S: Vector>(s: S, limit: f32, x: S::V) -> S::V {
    let zero = s.splat(0.0);
    s.sub(zero, s.max(s.splat(-limit), s.sub(zero, x)))
}
