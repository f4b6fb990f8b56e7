// The work on single rows between matrix products: norm, rotary with the KV write, and activation.
#pragma once

#include "numbers.cuh"
#include "reduce.cuh"

constexpr int ROW_THREADS = 512;

// A block for each row.
KERNEL(ROW_THREADS) normalize(Span<float> rows, Span<float> gain, Span<bf16> out, int width, float epsilon) {
    await_earlier_kernels();
    const size_t first = static_cast<size_t>(blockIdx.x) * width;
    float squares = 0.0f;
#pragma unroll 8
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) squares += rows[first + i] * rows[first + i];
    const float scale = rsqrtf(over_block<ROW_THREADS>(squares, Sum()) / width + epsilon);
#pragma unroll 8
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) out[first + i] = narrow(rows[first + i] * scale * gain[i]);
}

// A block for each row, and a warp for each head. Both gains have a head's length, or are empty.
KERNEL(ROW_THREADS)
rotate_and_store(Span<float> qkv, Span<Place> places, Span<float> frequencies, Span<float> query_gain,
                 Span<float> key_gain, Span<bf16> queries, Span<bf16> pool, int layer_line, int heads, int kv_heads,
                 int size, float epsilon, float query_scale) {
    await_earlier_kernels();
    const size_t row = blockIdx.x;
    const int lane = threadIdx.x % WARP, half = size / 2;
    const Place place = places[row];
    const Span<float> cosines = shared<float>(0, half), sines = shared<float>(half * sizeof(float), half);
    for (int i = threadIdx.x; i < half; i += ROW_THREADS) {
        float sine, cosine;
        sincosf(static_cast<float>(place.position) * frequencies[i], &sine, &cosine);
        sines[i] = sine;
        cosines[i] = cosine;
    }
    __syncthreads();

    const size_t line = static_cast<size_t>(place.line + layer_line) * 2 * kv_heads;
    for (int head = threadIdx.x / WARP; head < heads + 2 * kv_heads; head += ROW_THREADS / WARP) {
        const bool is_query = head < heads, is_rotated = head < heads + kv_heads;
        const Span<float> gain = is_query ? query_gain : key_gain;
        const bool is_normalized = is_rotated && gain.bytes > 0;
        const size_t from = (row * (heads + 2 * kv_heads) + head) * size;
        const size_t to = (is_query ? row * heads + head : line + head - heads) * size;
        const Span<bf16> out = is_query ? queries : pool;
        float scale = 1.0f;
        if (is_normalized) {
            float squares = 0.0f;
            for (int i = lane; i < size; i += WARP) squares += qkv[from + i] * qkv[from + i];
            scale = rsqrtf(over_lanes(squares, Sum()) / size + epsilon);
        }
        for (int i = lane; i < half; i += WARP) {
            float x = qkv[from + i], y = qkv[from + half + i];
            if (is_normalized) {
                x *= scale * gain[i];
                y *= scale * gain[half + i];
            }
            if (is_query) {
                x *= query_scale;
                y *= query_scale;
            }
            out[to + i] = narrow(is_rotated ? x * cosines[i] - y * sines[i] : x);
            out[to + half + i] = narrow(is_rotated ? y * cosines[i] + x * sines[i] : y);
        }
    }
}

// A thread for each eight outputs. A row of `gate_up` has `width` gates, and then as many values.
KERNEL(ROW_THREADS) activate(Span<bf16> gate_up, Span<bf16> out, int rows, int width) {
    await_earlier_kernels();
    const int vector = blockIdx.x * ROW_THREADS + threadIdx.x, column = vector % (width / 8) * 8;
    const size_t row = vector / (width / 8);
    if (row >= static_cast<size_t>(rows)) return;
    const Vector gates = gate_up.vector(row * 2 * width + column), ups = gate_up.vector((row * 2 + 1) * width + column);
    Vector result;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t gate = gates.pairs[i], up = ups.pairs[i];
        result.pairs[i] = pack(gated(low_half(gate), low_half(up)), gated(high_half(gate), high_half(up)));
    }
    out.vector(row * width + column) = result;
}
