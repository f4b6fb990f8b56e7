//! Vectors as plain arrays: what each instruction is specified to do, on any processor.

use std::array::from_fn;
use std::hint::black_box;

use bytemuck::cast;

use super::{LEAST_EXPONENT, MOST_LANES, Vector, widen_half};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Arrays<const LANES: usize, const TILE_ROWS: usize, const DOTS: bool>;

/// Methods that work lane by lane. They are neither inlined nor unrolled: here the time to compile matters most.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident),*) $body:block)*) => {$(
        #[inline(never)]
        fn $name(self, $($argument: Self::V),*) -> Self::V {
            let mut lanes = [0.0; LANES];
            for (lane, result) in lanes.iter_mut().enumerate().take(black_box(LANES)) {
                $(let $argument = $argument[lane];)*
                *result = $body;
            }
            lanes
        }
    )*};
}

impl<const LANES: usize, const TILE_ROWS: usize, const DOTS: bool> Vector for Arrays<LANES, TILE_ROWS, DOTS> {
    type V = [f32; LANES];
    const LANES: usize = LANES;
    const TILE_ROWS: usize = TILE_ROWS;
    const DOTS: bool = DOTS;
    const IN_REGISTERS: bool = false;

    #[inline(never)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(never)]
    fn splat(self, value: f32) -> Self::V {
        [value; LANES]
    }

    fn any_greater(self, a: Self::V, b: Self::V) -> bool {
        a.iter().zip(&b).any(|(a, b)| a > b)
    }

    #[inline(never)]
    fn exchange(self, a: Self::V, distance: usize) -> Self::V {
        from_fn(|lane| a[lane ^ distance])
    }

    #[inline(never)]
    fn low_bytes(self, a: Self::V) -> [u32; 4] {
        cast::<[u8; MOST_LANES], _>(from_fn(|lane| a[lane % LANES].to_bits() as u8))
    }

    #[inline(never)]
    unsafe fn widen_bytes(self, bytes: *const i8) -> Self::V {
        // SAFETY: the caller vouches for these bytes.
        unsafe { bytes.cast::<[[i8; 2]; LANES]>().read() }.map(|pair| cast(pair.map(i16::from)))
    }

    #[inline(never)]
    fn look_up(self, table: Self::V, indices: Self::V) -> Self::V {
        let table: &[u8] = bytemuck::cast_slice(&table);
        from_fn(|lane| {
            cast(cast::<_, [u8; 4]>(indices[lane]).map(|index| table[lane / 4 * 16..][..16][usize::from(index)]))
        })
    }

    #[inline(never)]
    fn shift_halves(self, a: Self::V, left: usize, right: usize) -> Self::V {
        a.map(|lane| cast(cast::<_, [i16; 2]>(lane).map(|half| half << left >> right)))
    }

    #[inline(never)]
    fn widen_halves(self, a: Self::V) -> [Self::V; 2] {
        let halves: &[u16] = bytemuck::cast_slice(&a);
        [0, LANES].map(|first| from_fn(|lane| widen_half(halves[first + lane])))
    }

    lanewise! {
        fn add(a, b) { a + b }
        fn sub(a, b) { a - b }
        fn mul(a, b) { a * b }
        fn div(a, b) { a / b }
        fn mul_add(a, b, c) { a.mul_add(b, c) }
        fn max(a, b) { if a > b { a } else { b } }
        fn floor(a) { a.floor() }
        fn times_power(a, exponent) {
            if exponent < LEAST_EXPONENT { 0.0 } else { a * f32::from_bits(((exponent + 127.0) as u32) << 23) }
        }
        fn add_integers(a, b) { f32::from_bits(a.to_bits().wrapping_add(b.to_bits())) }
        fn to_floats(integers) { cast::<_, i32>(integers) as f32 }
        fn and(a, b) { f32::from_bits(a.to_bits() & b.to_bits()) }
        fn or(a, b) { f32::from_bits(a.to_bits() | b.to_bits()) }
        fn pair(low, high) { f32::from_bits(low.to_bits() >> 16 | high.to_bits()) }
        fn low(pairs) { f32::from_bits(pairs.to_bits() << 16) }
        fn high(pairs) { f32::from_bits(pairs.to_bits() & 0xffff_0000) }
        fn dot_halves(sums, a, b) { dot_halves(sums, cast(a), cast(b)) }
        fn dot_quads(sums, unsigned, signed) { dot_quads::<DOTS>(sums, cast(unsigned), cast(signed)) }
        fn quad_totals(sums) {
            if DOTS { cast::<_, i32>(sums) as f32 } else { cast::<_, [i16; 2]>(sums).map(f32::from).iter().sum() }
        }
    }
}

fn dot_halves(sums: f32, a: [i16; 2], b: [i16; 2]) -> f32 {
    let product = |half: usize| i32::from(a[half]) * i32::from(b[half]);
    cast(cast::<_, i32>(sums).wrapping_add(product(0)).wrapping_add(product(1)))
}

fn dot_quads<const DOTS: bool>(sums: f32, unsigned: [u8; 4], signed: [i8; 4]) -> f32 {
    let product = |byte: usize| i32::from(unsigned[byte]) * i32::from(signed[byte]);
    let pairs = [product(0) + product(1), product(2) + product(3)];
    if DOTS {
        return cast(cast::<_, i32>(sums).wrapping_add(pairs[0] + pairs[1]));
    }
    let sums: [i16; 2] = cast(sums);
    cast([0, 1].map(|half| sums[half].wrapping_add(pairs[half].clamp(i16::MIN.into(), i16::MAX.into()) as i16)))
}
