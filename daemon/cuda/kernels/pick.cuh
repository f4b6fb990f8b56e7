// From a row of logits to a token and its score, so that the logits never leave the GPU. It follows the host's
// `Sampler`. Weights are integers, so their sums do not depend on the order in which threads add them.
#pragma once

#include "candidate.cuh"
#include "reduce.cuh"

constexpr int PICK_THREADS = 1024;
constexpr int BINS = 256;
constexpr uint32_t NO_TOKEN = 0xffffffffu;

struct Pick {
    // `given` and `top` are -1 to draw a token and to give no score. `mask` is -1 to allow every token.
    int row, result, given, top, mask, first_adjustment, adjustments, top_k;
    float temperature, floor, top_p, repetition_penalty;
    uint32_t uniform;
};

struct Adjustment {
    int token, is_repeated;
    // The kernel keeps the model's own logit in `raw`, for the score.
    float shift, raw;
};

struct Logits {
    Span<float> all;
    Span<uint32_t> masks;
    size_t first;
    int vocabulary;

    INLINE float& operator[](int token) const { return all[first + token]; }

    INLINE float masked(int token, int mask) const {
        return mask < 0 || masks[mask + token / 32] >> token % 32 & 1 ? (*this)[token] : -INFINITY;
    }

    INLINE u64 likeliest(int mask, u64 below = ~0ull) const {
        u64 best = 0;
#pragma unroll 8
        for (int token = threadIdx.x; token < vocabulary; token += PICK_THREADS) {
            const u64 next = candidate(masked(token, mask), token);
            if (next < below && next > best) best = next;
        }
        return over_block<PICK_THREADS>(best, Greatest());
    }
};

// Sums of 64 bits in shared memory, where only additions of 32 bits are atomic without a loop.
struct Bins {
    Span<uint32_t> halves = shared<uint32_t>(REDUCE_BYTES, 2 * BINS);

    INLINE void clear() const {
        if (threadIdx.x < 2 * BINS) halves[threadIdx.x] = 0;
    }

    INLINE void add(int bin, u64 amount) const {
        const uint32_t low = static_cast<uint32_t>(amount), before = low == 0 ? 0 : atomicAdd(&halves[bin], low);
        const uint32_t high = static_cast<uint32_t>(amount >> 32) + (before + low < before);
        if (high != 0) atomicAdd(&halves[BINS + bin], high);
    }

    INLINE u64 operator[](int bin) const { return static_cast<u64>(halves[BINS + bin]) << 32 | halves[bin]; }
};

// The tokens that may be drawn, in no order.
struct Candidates {
    const Pick& pick;
    const Logits& logits;
    Span<u64> lists;
    float best;
    int count;

    INLINE u64& operator[](int index) const { return lists[static_cast<size_t>(blockIdx.x) * logits.vocabulary + index]; }

    // Lists those that are not negligible, and not below `least`. Later passes then read only these.
    INLINE void collect(u64 least) {
        const Span<int> listed = shared<int>(REDUCE_BYTES + (BINS + 2) * sizeof(u64), 1);
        if (threadIdx.x == 0) listed[0] = 0;
        __syncthreads();
#pragma unroll 4
        for (int token = threadIdx.x; token < logits.vocabulary; token += PICK_THREADS) {
            const float logit = logits.masked(token, pick.mask);
            const u64 next = candidate(logit, token);
            if ((logit - best) / pick.temperature >= pick.floor && next >= least) (*this)[atomicAdd(&listed[0], 1)] = next;
        }
        __syncthreads();
        count = listed[0];
    }

    INLINE u64 weight(u64 of) const {
        return static_cast<u64>(expf((logit_of(of) - best) / pick.temperature) * static_cast<float>(1ull << 40));
    }

    // A share of the whole weight, and never none.
    INLINE u64 part(double share) const {
        u64 total = 0;
#pragma unroll 4
        for (int i = threadIdx.x; i < count; i += PICK_THREADS) total += weight((*this)[i]);
        total = over_block<PICK_THREADS>(total, Sum());
        return Greatest()(static_cast<u64>(ceil(static_cast<double>(total) * share)), 1ull);
    }

    // Going down by their last `bits` bits, the one at which their weight, or their count, reaches `target`. Each round
    // finds eight more of those bits.
    INLINE u64 reaching(u64 target, bool by_weight, int bits) const {
        const Bins bins;
        const Span<u64> found = shared<u64>(REDUCE_BYTES + BINS * sizeof(u64), 2);
        u64 known = 0, prefix = 0;
        for (int shift = bits - 8; shift >= 0; shift -= 8) {
            bins.clear();
            __syncthreads();
            // Neighbours often share a bin, so a thread adds up its own before it contends for one.
            int bin = 0;
            u64 amount = 0;
#pragma unroll 4
            for (int i = threadIdx.x; i < count; i += PICK_THREADS) {
                const u64 next = (*this)[i];
                if ((next & known) != prefix) continue;
                if (const int next_bin = next >> shift & (BINS - 1); next_bin != bin) {
                    bins.add(bin, amount);
                    bin = next_bin;
                    amount = 0;
                }
                amount += by_weight ? weight(next) : 1;
            }
            bins.add(bin, amount);
            __syncthreads();
            if (const int own = threadIdx.x; own < BINS) {
                u64 before = 0;
                for (int other = own + 1; other < BINS; other++) before += bins[other];
                if (before < target && target <= before + bins[own]) {
                    found[0] = own;
                    found[1] = before;
                }
            }
            __syncthreads();
            known |= static_cast<u64>(BINS - 1) << shift;
            prefix |= found[0] << shift;
            target -= found[1];
        }
        return prefix;
    }
};

INLINE uint32_t draw(const Pick& pick, const Logits& logits, Span<u64> lists) {
    const u64 likeliest = logits.likeliest(pick.mask);
    const float best = logit_of(likeliest);
    if (likeliest == 0 || best == -INFINITY) return NO_TOKEN;
    if (pick.temperature <= 0.0f || pick.top_k == 1 || best == INFINITY) return token_of(likeliest);

    Candidates candidates = {pick, logits, lists, best, 0};
    candidates.collect(0);
    if (candidates.count <= 1) return token_of(likeliest);
    if (0 < pick.top_k && pick.top_k < candidates.count) candidates.collect(candidates.reaching(pick.top_k, false, 64));
    if (pick.top_p < 1.0f) candidates.collect(candidates.reaching(candidates.part(pick.top_p), true, 64));
    // The host goes through them likeliest first if it has had to sort them, and else by token.
    const int bits = pick.top_k > 0 || pick.top_p < 1.0f ? 64 : 32;
    return token_of(candidates.reaching(candidates.part(pick.uniform / 4294967296.0), true, bits));
}

// A block for each pick. A result is a token and its log-probability, and then such a pair for each of the likeliest.
// The logits are adjusted in place.
KERNEL(PICK_THREADS)
pick_tokens(Span<float> all_logits, Span<Pick> picks, Span<Adjustment> adjustments, Span<uint32_t> masks,
            Span<u64> lists, Span<uint32_t> results, int vocabulary) {
    await_earlier_kernels();
    const Pick pick = picks[blockIdx.x];
    const Logits logits = {all_logits, masks, static_cast<size_t>(pick.row) * vocabulary, vocabulary};

    float best = 0.0f, log_sum = 0.0f;
    if (pick.top >= 0) {
        u64 next = logits.likeliest(-1);
        best = logit_of(next);
        float sum = 0.0f;
#pragma unroll 8
        for (int token = threadIdx.x; token < vocabulary; token += PICK_THREADS) sum += expf(logits[token] - best);
        log_sum = logf(over_block<PICK_THREADS>(sum, Sum()));
        for (int rank = 1; rank <= pick.top; rank++) {
            if (threadIdx.x == 0) {
                results[pick.result + 2 * rank] = token_of(next);
                results[pick.result + 2 * rank + 1] = __float_as_uint(logit_of(next) - best - log_sum);
            }
            if (rank < pick.top) next = logits.likeliest(-1, next);
        }
    }

    const int end = pick.first_adjustment + pick.adjustments;
    for (int i = pick.first_adjustment + threadIdx.x; i < end; i += PICK_THREADS) {
        Adjustment& adjustment = adjustments[i];
        float logit = adjustment.raw = logits[adjustment.token];
        if (adjustment.is_repeated) logit = logit > 0.0f ? logit / pick.repetition_penalty : logit * pick.repetition_penalty;
        logits[adjustment.token] = logit + adjustment.shift;
    }
    __syncthreads();
    const uint32_t token = pick.given >= 0 ? pick.given : draw(pick, logits, lists);

    if (threadIdx.x == 0) {
        results[pick.result] = token;
        if (token != NO_TOKEN) results[pick.result + 1] = __float_as_uint(logits[token] - best - log_sum);
    }
    __syncthreads();
    for (int i = pick.first_adjustment + threadIdx.x; i < end; i += PICK_THREADS) {
        if (static_cast<uint32_t>(adjustments[i].token) != token) continue;
        results[pick.result + 1] = __float_as_uint(adjustments[i].raw - best - log_sum);
    }
}
