//! NEON with the dot-product instructions.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::native::{enter, instructions};
use super::{LEAST_EXPONENT, MOST_TILE_ROWS, Vector};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("neon") && is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }
}

impl Vector for Neon {
    type V = float32x4_t;
    const LANES: usize = 4;
    const TILE_ROWS: usize = MOST_TILE_ROWS;
    const DOTS: bool = true;
    const REMOVES_OFFSET: bool = true;

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        enter!("neon,dotprod", work)
    }

    #[inline(always)]
    unsafe fn widen_bytes(self, bytes: *const i8) -> float32x4_t {
        // SAFETY: `self` exists only where `detect` found these instructions, and the caller vouches for 8 bytes.
        unsafe { vreinterpretq_f32_s16(vmovl_s8(vld1_s8(bytes))) }
    }

    instructions! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }
        // Neither of the instructions for a maximum gives `b` whenever one side is not a number.
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vbslq_f32(vcgtq_f32(a, b), a, b) }
        fn floor(a: float32x4_t) -> float32x4_t { vrndmq_f32(a) }
        fn any_greater(a: float32x4_t, b: float32x4_t) -> bool { vmaxvq_u32(vcgtq_f32(a, b)) != 0 }
        fn times_power(a: float32x4_t, exponent: float32x4_t) -> float32x4_t {
            let biased = vaddq_s32(vcvtq_s32_f32(exponent), vdupq_n_s32(127));
            let product = vmulq_f32(a, vreinterpretq_f32_s32(vshlq_n_s32::<23>(biased)));
            let is_too_small = vcltq_f32(exponent, vdupq_n_f32(LEAST_EXPONENT));
            vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(product), is_too_small))
        }
        fn exchange(a: float32x4_t, distance: usize) -> float32x4_t {
            if distance == 1 { vrev64q_f32(a) } else { vextq_f32::<2>(a, a) }
        }
        fn low_bytes(a: float32x4_t) -> [u32; 4] {
            let quad = vqtbl1_u8(vreinterpretq_u8_f32(a), vcreate_u8(0x0c08_0400));
            [vget_lane_u32::<0>(vreinterpret_u32_u8(quad)), 0, 0, 0]
        }
        fn look_up(table: float32x4_t, indices: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(table), vreinterpretq_u8_f32(indices)))
        }
        fn add_integers(a: float32x4_t, b: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_f32(a), vreinterpretq_s32_f32(b)))
        }
        fn to_floats(integers: float32x4_t) -> float32x4_t { vcvtq_f32_s32(vreinterpretq_s32_f32(integers)) }
        fn and(a: float32x4_t, b: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)))
        }
        fn or(a: float32x4_t, b: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vorrq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)))
        }
        fn shift_halves(a: float32x4_t, left: usize, right: usize) -> float32x4_t {
            let shifted = vshlq_s16(vreinterpretq_s16_f32(a), vdupq_n_s16(left as i16));
            vreinterpretq_f32_s16(vshlq_s16(shifted, vdupq_n_s16(-(right as i16))))
        }
        fn widen_halves(a: float32x4_t) -> [float32x4_t; 2] {
            let (first, second);
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) first, in(vreg) a, options(pure, nomem, nostack));
            asm!("fcvtl2 {:v}.4s, {:v}.8h", lateout(vreg) second, in(vreg) a, options(pure, nomem, nostack));
            [first, second]
        }
        fn pair(low: float32x4_t, high: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vsriq_n_u32::<16>(vreinterpretq_u32_f32(high), vreinterpretq_u32_f32(low)))
        }
        fn low(pairs: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vshlq_n_u32::<16>(vreinterpretq_u32_f32(pairs)))
        }
        fn high(pairs: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(pairs), vdupq_n_u32(0xffff_0000)))
        }
        fn dot_halves(sums: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
            let (a, b) = (vreinterpretq_s16_f32(a), vreinterpretq_s16_f32(b));
            let products = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
            vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_f32(sums), products))
        }
        fn dot_quads(sums: float32x4_t, unsigned: float32x4_t, signed: float32x4_t) -> float32x4_t {
            // A tile's rows share this step.
            let without_offset = veorq_s8(vreinterpretq_s8_f32(unsigned), vdupq_n_s8(i8::MIN));
            vreinterpretq_f32_s32(signed_dot(vreinterpretq_s32_f32(sums), without_offset, vreinterpretq_s8_f32(signed)))
        }
        fn quad_totals(sums: float32x4_t) -> float32x4_t { vcvtq_f32_s32(vreinterpretq_s32_f32(sums)) }
    }
}

/// `vdotq_s32`, which stable Rust lacks.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn signed_dot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: this function's features include the instruction, which touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
