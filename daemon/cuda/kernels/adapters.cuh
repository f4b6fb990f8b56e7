// The low-rank updates of one product, for all adapters at once: `adapt_down` and then `adapt_up`.
//
// These matrices are small and each is read once, so they go straight into registers.
#pragma once

#include "numbers.cuh"
#include "reduce.cuh"

constexpr int DOWN_THREADS = 512;
constexpr int UP_THREADS = 256;
constexpr int WARP_OUTPUTS = 32;

// Both are empty if the adapter leaves the product alone.
struct Factors {
    Span<bf16> down, up;
};

// Up to 16 consecutive rows, and their adapter's factors for each product.
struct AdaptedRows {
    Span<Factors> factors;
    int first, count;
};

// Consecutive rows of a matrix, with zeros all around.
struct Rows {
    Span<bf16> values;
    size_t first;
    int count, width, stride;

    INLINE Vector at(int row, int column) const {
        return row < count && column < width ? values.vector((first + row) * stride + column) : Vector{};
    }
};

// A warp's products of 16 rows with 32 rows of weights. A lane has those of row lane / 4 and 8 further on, for the
// eight outputs from lane % 4 * 8.
struct WarpProducts {
    float sums[4][4] = {};

    INLINE float at(int which, int output) const { return sums[output / 2][which * 2 + output % 2]; }

    // Takes 32 columns from `first` on, every `step`, and loads `DEPTH` such pieces at a time. The order of columns
    // does not matter to a product, so a lane reads eight that are neighbours.
    template <int DEPTH>
    INLINE void add(const Rows& rows, const Rows& weights, int first_output, int first, int step) {
        const int row = threadIdx.x % WARP / 4, output = first_output + row / 2 * 8 + row % 2;
#pragma unroll 1
        for (; first < rows.width; first += DEPTH * step) {
            Vector left[DEPTH][2], right[DEPTH][4];
#pragma unroll
            for (int piece = 0; piece < DEPTH; piece++) {
                const int column = first + piece * step + threadIdx.x % 4 * 8;
#pragma unroll
                for (int which = 0; which < 2; which++) left[piece][which] = rows.at(row + 8 * which, column);
#pragma unroll
                for (int i = 0; i < 4; i++) right[piece][i] = weights.at(output + 2 * i, column);
            }
#pragma unroll
            for (int part = 0; part < 2 * DEPTH; part++) {
                const int piece = part / 2, pair = part % 2 * 2;
                const Vector &upper = left[piece][0], &lower = left[piece][1];
                const uint32_t a[4] = {upper.pairs[pair], lower.pairs[pair], upper.pairs[pair + 1],
                                       lower.pairs[pair + 1]};
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    multiply_add(sums[i], a, right[piece][i].pairs[pair], right[piece][i].pairs[pair + 1]);
                }
            }
        }
    }
};

// A block for each `AdaptedRows` and 32 ranks. Its warps share the inputs out. `reduced` has `most_ranks` in a row.
KERNEL(DOWN_THREADS)
adapt_down(Span<AdaptedRows> list, Span<bf16> input, Span<bf16> reduced, int product, int inputs, int most_ranks) {
    await_earlier_kernels();
    constexpr int WARPS = DOWN_THREADS / WARP, RESULTS = 16 * WARP_OUTPUTS;
    static_assert(RESULTS == DOWN_THREADS);
    const int blocks = (most_ranks + WARP_OUTPUTS - 1) / WARP_OUTPUTS, first_rank = blockIdx.x % blocks * WARP_OUTPUTS;
    const AdaptedRows own = list[blockIdx.x / blocks];
    const Span<bf16> down = own.factors[product].down;
    const int ranks = static_cast<unsigned>(down.bytes / sizeof(bf16)) / inputs;
    if (first_rank >= ranks) return;

    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const Rows rows = {input, static_cast<size_t>(own.first), own.count, inputs, inputs};
    WarpProducts products;
    products.add<4>(rows, {down, 0, ranks, inputs, inputs}, first_rank, warp * 32, WARPS * 32);

    const Span<float> of_warps = shared<float>(0, WARPS * RESULTS);
#pragma unroll
    for (int i = 0; i < 16; i++) of_warps[warp * RESULTS + i * WARP + lane] = products.at(i / 8, i % 8);
    __syncthreads();
    // Warp i adds up every lane's ith result.
    float sum = 0.0f;
#pragma unroll
    for (int other = 0; other < WARPS; other++) sum += of_warps[other * RESULTS + threadIdx.x];
    const int row = lane / 4 + warp / 8 * 8, rank = first_rank + lane % 4 * 8 + warp % 8;
    if (row < own.count && rank < ranks) reduced[(own.first + row) * most_ranks + rank] = narrow(sum);
}

INLINE void add_eight(Span<bf16> out, size_t index, const float (&values)[8]) {
    Vector sums = out.vector(index);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        sums.pairs[i] = pack(low_half(sums.pairs[i]) + values[2 * i], high_half(sums.pairs[i]) + values[2 * i + 1]);
    }
    out.vector(index) = sums;
}

INLINE void add_eight(Span<float> out, size_t index, const float (&values)[8]) {
    const float4 low = out.as<float4>(index), high = out.as<float4>(index + 4);
    out.as<float4>(index) = {low.x + values[0], low.y + values[1], low.z + values[2], low.w + values[3]};
    out.as<float4>(index + 4) = {high.x + values[4], high.y + values[5], high.z + values[6], high.w + values[7]};
}

// A warp for each `AdaptedRows` and 32 outputs.
template <class Out>
INLINE void adapt_up(Span<AdaptedRows> list, Span<bf16> reduced, Span<Out> out, int product, int outputs,
                     int most_ranks, float scale) {
    await_earlier_kernels();
    const int blocks = (outputs + UP_THREADS - 1) / UP_THREADS, lane = threadIdx.x % WARP;
    const int first_output = blockIdx.x % blocks * UP_THREADS + threadIdx.x / WARP * WARP_OUTPUTS;
    const AdaptedRows own = list[blockIdx.x / blocks];
    const Span<bf16> up = own.factors[product].up;
    const int ranks = static_cast<unsigned>(up.bytes / sizeof(bf16)) / outputs;
    if (ranks == 0) return;

    const Rows rows = {reduced, static_cast<size_t>(own.first), own.count, ranks, most_ranks};
    WarpProducts products;
    products.add<1>(rows, {up, 0, outputs, ranks, ranks}, first_output, 0, 32);
#pragma unroll
    for (int which = 0; which < 2; which++) {
        const int row = lane / 4 + 8 * which, output = first_output + lane % 4 * 8;
        if (row >= own.count || output >= outputs) continue;
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = scale * products.at(which, i);
        add_eight(out, (rows.first + row) * outputs + output, values);
    }
}

KERNEL(UP_THREADS)
adapt_up_bf16(Span<AdaptedRows> list, Span<bf16> reduced, Span<bf16> out, int product, int outputs, int most_ranks,
              float scale) {
    adapt_up(list, reduced, out, product, outputs, most_ranks, scale);
}

KERNEL(UP_THREADS)
adapt_up_f32(Span<AdaptedRows> list, Span<bf16> reduced, Span<float> out, int product, int outputs, int most_ranks,
             float scale) {
    adapt_up(list, reduced, out, product, outputs, most_ranks, scale);
}
