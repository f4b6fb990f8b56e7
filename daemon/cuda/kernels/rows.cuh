// The work on single rows between matrix products: norms and the activation.
#pragma once

#include "numbers.cuh"
#include "reduce.cuh"

constexpr int ROW_THREADS = 512;

// What brings a row to a mean square of one. A block works on a row.
INLINE float norm_scale(Span<float> rows, int width, float epsilon) {
    const size_t first = static_cast<size_t>(blockIdx.x) * width;
    float squares = 0.0f;
#pragma unroll 8
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) squares += rows[first + i] * rows[first + i];
    return rsqrtf(over_block<ROW_THREADS>(squares, Sum()) / width + epsilon);
}

KERNEL(ROW_THREADS) normalize(Span<float> rows, Span<float> gain, Span<bf16> out, int width, float epsilon) {
    await_earlier_kernels();
    const size_t first = static_cast<size_t>(blockIdx.x) * width;
    const float scale = norm_scale(rows, width, epsilon);
#pragma unroll 8
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) out[first + i] = narrow(rows[first + i] * scale * gain[i]);
}

// The rows are left as zeros.
KERNEL(ROW_THREADS) add_normalized(Span<float> rows, Span<float> gain, Span<float> sums, int width, float epsilon) {
    await_earlier_kernels();
    const size_t first = static_cast<size_t>(blockIdx.x) * width;
    const float scale = norm_scale(rows, width, epsilon);
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) {
        sums[first + i] += rows[first + i] * scale * gain[i];
        rows[first + i] = 0.0f;
    }
}

// A thread for each eight outputs. The gates begin the rows of one matrix, and what they gate begins at `first_up` in
// the rows of another, or of the same.
KERNEL(ROW_THREADS)
activate(Span<bf16> gates, Span<bf16> ups, Span<bf16> out, int rows, int width, int gate_stride, int up_stride,
         int first_up, float linear, float cubic, float limit, float shift) {
    await_earlier_kernels();
    const int vector = blockIdx.x * ROW_THREADS + threadIdx.x, column = vector % (width / 8) * 8;
    const size_t row = vector / (width / 8);
    if (row >= static_cast<size_t>(rows)) return;
    const Activation gated = {linear, cubic, limit, shift};
    const Vector own_gates = gates.vector(row * gate_stride + column);
    const Vector own_ups = ups.vector(row * up_stride + first_up + column);
    Vector result;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t gate = own_gates.pairs[i], up = own_ups.pairs[i];
        result.pairs[i] = pack(gated(low_half(gate), low_half(up)), gated(high_half(gate), high_half(up)));
    }
    out.vector(row * width + column) = result;
}
