// Sums and maxima over a warp or a block. Every thread gets the same result.
#pragma once

constexpr int WARP = 32;

struct Sum {
    template <class T>
    INLINE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Greatest {
    template <class T>
    INLINE T operator()(T a, T b) const {
        return b > a ? b : a;
    }
};

// Over each `LANES` neighbouring lanes.
template <int LANES = WARP, class T, class Combine>
INLINE T over_lanes(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) value = combine(value, shuffle_xor(value, distance));
    return value;
}

// The start of shared memory that `over_block` uses.
constexpr int REDUCE_BYTES = WARP * sizeof(u64);

template <int THREADS, class T, class Combine>
INLINE T over_block(T value, Combine combine) {
    constexpr int WARPS = THREADS / WARP;
    const Span<T> of_warps = shared<T>(0, WARPS);
    value = over_lanes(value, combine);
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[threadIdx.x % WARPS];
    __syncthreads();
    return over_lanes<WARPS>(value, combine);
}
