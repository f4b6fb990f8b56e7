// A mixture of experts in five launches, in the order of this file. The host never learns which experts were chosen.
//
// Choice c is one of those of row c / top_k. `order` lists the choices by their expert, so that an expert's weights are
// read once for up to 64 of them.
#pragma once

#include "candidate.cuh"
#include "numbers.cuh"
#include "reduce.cuh"
#include "stage.cuh"

constexpr int ROUTE_THREADS = 128;
constexpr int GROUP_THREADS = 512;
constexpr int EXPERT_THREADS = 128;
constexpr int GROUP_CHOICES = 64;

struct Choice {
    int expert;
    float weight;
};

// Choices of one expert that are neighbours in `order`. Groups that are not needed have none.
struct Group {
    int expert, first, count;
};

// A warp for each row, whose lane n makes the nth choice. Of equal ones, the first expert wins. `biases` and `scales`
// have a value for each expert, or are empty.
KERNEL(ROUTE_THREADS)
choose_experts(Span<float> logits, Span<float> biases, Span<float> scales, Span<Choice> choices, int rows, int experts,
               int top_k, int by_sigmoid, int is_normalized) {
    await_earlier_kernels();
    const int row = (blockIdx.x * ROUTE_THREADS + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
    if (row >= rows) return;
    const auto logit = [&](int expert) { return logits[row * experts + expert]; };
    u64 latest = ~0ull;
    // Logits that are not numbers leave no candidate, and must still name an expert.
    int own = 0;
    for (int nth = 0; nth < top_k; nth++) {
        u64 best = 0;
        for (int expert = lane; expert < experts; expert += WARP) {
            const float rank = biases.bytes > 0 ? sigmoid(logit(expert)) + biases[expert] : logit(expert);
            const u64 next = candidate(rank, expert);
            if (next < latest && next > best) best = next;
        }
        latest = over_lanes(best, Greatest());
        if (lane == nth && latest != 0) own = token_of(latest);
    }

    const float greatest = over_lanes(lane < top_k ? logit(own) : -INFINITY, Greatest());
    const auto score = [&](int expert) { return by_sigmoid ? sigmoid(logit(expert)) : expf(logit(expert) - greatest); };
    float total = 1.0f;
    if (is_normalized) {
        // Sigmoids can all be zero.
        total = over_lanes(lane < top_k ? score(own) : 0.0f, Sum()) + 1e-20f;
    } else if (!by_sigmoid) {
        float sum = 0.0f;
        for (int expert = lane; expert < experts; expert += WARP) sum += score(expert);
        total = over_lanes(sum, Sum());
    }
    if (lane < top_k) choices[row * top_k + lane] = {own, score(own) / total * (scales.bytes > 0 ? scales[own] : 1.0f)};
}

// One block. The order within an expert may differ from run to run, which changes no result.
KERNEL(GROUP_THREADS) group_choices(Span<Choice> choices, Span<int> order, Span<Group> groups, int experts) {
    await_earlier_kernels();
    const Span<int> counts = shared<int>(0, experts), next = shared<int>(experts * sizeof(int), experts);
    const int choice_count = choices.bytes / sizeof(Choice), group_count = groups.bytes / sizeof(Group);
    for (int expert = threadIdx.x; expert < experts; expert += GROUP_THREADS) counts[expert] = 0;
    for (int group = threadIdx.x; group < group_count; group += GROUP_THREADS) groups[group].count = 0;
    __syncthreads();
#pragma unroll 8
    for (int choice = threadIdx.x; choice < choice_count; choice += GROUP_THREADS) {
        atomicAdd(&counts[choices[choice].expert], 1);
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < experts; expert += GROUP_THREADS) {
        int first = 0, group = 0;
        for (int earlier = 0; earlier < expert; earlier++) {
            first += counts[earlier];
            group += (counts[earlier] + GROUP_CHOICES - 1) / GROUP_CHOICES;
        }
        next[expert] = first;
        for (int left = counts[expert]; left > 0; left -= GROUP_CHOICES, first += GROUP_CHOICES) {
            groups[group++] = {expert, first, left < GROUP_CHOICES ? left : GROUP_CHOICES};
        }
    }
    __syncthreads();
#pragma unroll 8
    for (int choice = threadIdx.x; choice < choice_count; choice += GROUP_THREADS) {
        order[atomicAdd(&next[choices[choice].expert], 1)] = choice;
    }
}

// A block's products of a group's rows with two runs of 64 rows of weights. A warp has 16 rows of each run.
struct GroupProducts {
    static constexpr int STAGES = 3, COLUMNS = 64, WEIGHTS = 128, THREAD_ROWS = EXPERT_THREADS / 8;
    // The group's rows, and then the weights.
    using Both = Staged<GROUP_CHOICES + WEIGHTS, COLUMNS>;

    Span<bf16> input, weights;
    int inputs, count;
    // Of those that this thread copies, or -1.
    int input_rows[GROUP_CHOICES / THREAD_ROWS], weight_rows[WEIGHTS / THREAD_ROWS];
    // For each 16 choices, run and 8 weights.
    float sums[GROUP_CHOICES / 16][2][2][4];

    // A row of the input stands for `choices_per_row` choices.
    INLINE void find_inputs(const Group& group, Span<int> order, int choices_per_row) {
#pragma unroll
        for (int round = 0; round < GROUP_CHOICES / THREAD_ROWS; round++) {
            const int member = round * THREAD_ROWS + threadIdx.x / 8;
            input_rows[round] = member < count ? order[group.first + member] / choices_per_row : -1;
        }
    }

    INLINE void find_weights(int run, int first, int end) {
#pragma unroll
        for (int round = 0; round < 64 / THREAD_ROWS; round++) {
            const int row = first + round * THREAD_ROWS + threadIdx.x / 8;
            weight_rows[run * 64 / THREAD_ROWS + round] = row < end ? row : -1;
        }
    }

    INLINE void start_row(Vector& to, Span<bf16> from, int row, int column) const {
        const bool is_present = row >= 0 && column < inputs;
        start_copy(to, from.vector(is_present ? static_cast<size_t>(row) * inputs + column : 0), is_present);
    }

    INLINE void start_stage(int nth) const {
        const Both both(nth % STAGES * Both::COUNT);
        const int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8, input_column = nth * COLUMNS + column;
        if (nth * COLUMNS < inputs) {
#pragma unroll
            for (int round = 0; round < GROUP_CHOICES / THREAD_ROWS; round++) {
                if (round * THREAD_ROWS >= count) break;
                start_row(both.at(round * THREAD_ROWS + row, column), input, input_rows[round], input_column);
            }
#pragma unroll
            for (int round = 0; round < WEIGHTS / THREAD_ROWS; round++) {
                Vector& to = both.at(GROUP_CHOICES + round * THREAD_ROWS + row, column);
                start_row(to, weights, weight_rows[round], input_column);
            }
        }
        group_copies();
    }

    // For `PARTS` times 16 choices.
    template <int PARTS>
    INLINE void add_stage(int nth) {
        const Both both(nth % STAGES * Both::COUNT);
        const int lane = threadIdx.x % WARP;
        const int weight = GROUP_CHOICES + threadIdx.x / WARP * 16 + lane / 16 * 8 + lane % 8;
#pragma unroll
        for (int depth = 0; depth < COLUMNS; depth += 16) {
            uint32_t b[2][4];
#pragma unroll
            for (int run = 0; run < 2; run++) {
                load_matrices(b[run], both.at(weight + run * 64, depth + lane / 8 % 2 * 8));
            }
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                uint32_t a[4];
                load_matrices(a, both.at(part * 16 + lane % 16, depth + lane / 16 * 8));
#pragma unroll
                for (int run = 0; run < 2; run++) {
                    multiply_add(sums[part][run][0], a, b[run][0], b[run][1]);
                    multiply_add(sums[part][run][1], a, b[run][2], b[run][3]);
                }
            }
        }
    }

    INLINE void multiply() {
        for (int nth = 0; nth < STAGES - 1; nth++) start_stage(nth);
        for (int nth = 0; nth * COLUMNS < inputs; nth++) {
            finish_copies<STAGES - 2>();
            __syncthreads();  // This stage has arrived, and no warp still reads the one before it.
            start_stage(nth + STAGES - 1);
            if (count <= 16) {
                add_stage<1>(nth);
            } else {
                add_stage<GROUP_CHOICES / 16>(nth);
            }
        }
    }

    // Gives each member of the group, a place in the runs, and two products with each run from there on.
    template <class Take>
    INLINE void for_each(Take take) const {
#pragma unroll
        for (int i = 0; i < GROUP_CHOICES / 4; i++) {
            const int part = i / 4, which = i / 2 % 2, half = i % 2;
            const int member = part * 16 + which * 8 + threadIdx.x % WARP / 4;
            const float(&first)[4] = sums[part][0][half], (&second)[4] = sums[part][1][half];
            if (member >= count) continue;
            take(member, threadIdx.x / WARP * 16 + half * 8 + threadIdx.x % 4 * 2,
                 float2{first[which * 2], first[which * 2 + 1]}, float2{second[which * 2], second[which * 2 + 1]});
        }
    }
};

// `biases` has one for each row of weights, or is empty.
INLINE float2 biased(float2 products, Span<float> biases, int row) {
    return biases.bytes == 0 ? products : float2{products.x + biases[row], products.y + biases[row + 1]};
}

// A block for each group and 64 outputs. An expert has `width` gates, and as many values from `first_up` on, which is
// 0 if they are the same. The rows of `out` are in the order of the choices.
KERNEL(EXPERT_THREADS)
experts_gated(Span<bf16> input, Span<bf16> weights, Span<float> biases, Span<int> order, Span<Group> groups,
              Span<bf16> out, int hidden, int width, int top_k, int first_up, float linear, float cubic, float limit,
              float shift) {
    await_earlier_kernels();
    const int blocks = (width + 63) / 64, first = blockIdx.x % blocks * 64;
    const Group group = groups[blockIdx.x / blocks];
    if (group.count == 0) return;
    GroupProducts products = {input, weights, hidden, group.count, {}, {}, {}};
    products.find_inputs(group, order, top_k);
    const int gates = group.expert * (first_up + width), values = gates + first_up;
    products.find_weights(0, gates + first, gates + width);
    products.find_weights(1, values + first, values + width);
    products.multiply();
    const Activation gated = {linear, cubic, limit, shift};
    products.for_each([&](int member, int place, float2 gate, float2 up) {
        const size_t choice = order[group.first + member];
        if (first + place >= width) return;
        gate = biased(gate, biases, gates + first + place);
        up = biased(up, biases, values + first + place);
        out.as<uint32_t>(choice * width + first + place) = pack(gated(gate.x, up.x), gated(gate.y, up.y));
    });
}

// A block for each group and 128 outputs.
KERNEL(EXPERT_THREADS)
experts_down(Span<bf16> input, Span<bf16> weights, Span<float> biases, Span<int> order, Span<Group> groups,
             Span<float> out, int hidden, int width) {
    await_earlier_kernels();
    const int blocks = (hidden + 127) / 128, first = blockIdx.x % blocks * 128;
    const Group group = groups[blockIdx.x / blocks];
    if (group.count == 0) return;
    GroupProducts products = {input, weights, width, group.count, {}, {}, {}};
    products.find_inputs(group, order, 1);
    const int own = group.expert * hidden;
    products.find_weights(0, own + first, own + hidden);
    products.find_weights(1, own + first + 64, own + hidden);
    products.multiply();
    products.for_each([&](int member, int place, float2 low, float2 high) {
        const size_t choice = order[group.first + member];
        const int left = first + place, right = left + 64;
        if (left < hidden) out.as<float2>(choice * hidden + left) = biased(low, biases, own + left);
        if (right < hidden) out.as<float2>(choice * hidden + right) = biased(high, biases, own + right);
    });
}

// A thread for each four values of the residual.
KERNEL(ROUTE_THREADS)
mix_experts(Span<Choice> choices, Span<float> results, Span<float> residual, int rows, int hidden, int top_k,
            float scale) {
    await_earlier_kernels();
    const int index = (blockIdx.x * ROUTE_THREADS + threadIdx.x) * 4, row = index / hidden;
    if (row >= rows) return;
    float4 sum = residual.as<float4>(index);
#pragma unroll 4
    for (int choice = row * top_k; choice < (row + 1) * top_k; choice++) {
        const float weight = scale * choices[choice].weight;
        const float4 result = results.as<float4>(static_cast<size_t>(choice) * hidden + index % hidden);
        sum.x += weight * result.x;
        sum.y += weight * result.y;
        sum.z += weight * result.z;
        sum.w += weight * result.w;
    }
    residual.as<float4>(index) = sum;
}
