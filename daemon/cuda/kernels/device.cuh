// The instructions that the kernels need from a GPU. host/shim.h has the same functions for a CPU.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define INLINE __device__ __forceinline__

// The host works out every index beforehand, so only the emulator checks them.
INLINE void check_access(size_t, size_t, size_t, size_t, const void*) {}

#include "span.cuh"

// Part of the block's dynamic shared memory.
template <class T>
INLINE Span<T> shared(size_t offset, size_t count) {
    extern __shared__ Vector shared_memory[];
    return {reinterpret_cast<T*>(reinterpret_cast<char*>(shared_memory) + offset), count * sizeof(T)};
}

template <class T>
INLINE T shuffle_xor(T value, int lanes) {
    return __shfl_xor_sync(0xffffffff, value, lanes);
}

// Rounds two values to bf16, the first into the low half.
INLINE uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

INLINE uint32_t shared_address(const Vector& vector) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(&vector));
}

// Starts a copy into shared memory, of zeros unless `is_present`.
INLINE void start_copy(Vector& to, const Vector& from, bool is_present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(&from)), "r"(is_present ? 16 : 0)
                 : "memory");
}

// Waits for this thread's copies.
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// Loads four 8x8 matrices from shared memory. Lane l names row l % 8 of matrix l / 8.
INLINE void load_matrices(uint32_t (&out)[4], const Vector& row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

INLINE void load_matrices_transposed(uint32_t (&out)[4], const Vector& row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The warp adds the product of a 16x16 and a 16x8 matrix to a 16x8 one.
INLINE void multiply_add(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
