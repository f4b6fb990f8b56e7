// Attention for tiles of up to 128 queries, with the matrix instructions that compute capability 9.0 alone has. Only
// these reach its peak, and they run beside the softmax.
#pragma once

#include "queries.cuh"

constexpr int WIDE_THREADS = 256;
constexpr int WIDE_KEYS = 128;
// One has the keys that are scored, one the values that are added, and one is being filled.
constexpr int WIDE_STAGES = 3;

template <int SIZE>
struct WideQueries : Queries<SIZE, WIDE_KEYS> {
    float scores[WIDE_KEYS / 8][4];
    uint32_t weights[WIDE_KEYS / 16][4];

    INLINE void start_scoring(Staged<WIDE_KEYS, SIZE> keys) {
        open_products(scores);
#pragma unroll
        for (int depth = 0; depth < SIZE / 16; depth++) {
#pragma unroll
            for (int key = 0; key < WIDE_KEYS; key += 64) {
                start_product<false>(&scores[key / 8], this->values[depth], keys.at(key, depth * 16), depth > 0);
            }
        }
        group_products();
    }

    INLINE void start_adding(Staged<WIDE_KEYS, SIZE> staged_values) {
        open_products(this->sum);
#pragma unroll
        for (int key = 0; key < WIDE_KEYS; key += 16) {
#pragma unroll
            for (int column = 0; column < SIZE; column += 64) {
                start_product<true>(&this->sum[column / 8], weights[key / 16], staged_values.at(key, column), true);
            }
        }
        group_products();
    }
};

// When it returns, the stage has arrived for the matrix instructions, and no warp still reads the one after it.
INLINE void await_wide_stage() {
    finish_copies<0>();
    show_to_products();
    __syncthreads();
}

template <int SIZE>
INLINE void attend_wide(const Attention& a) {
    using WideStage = Stage<SIZE, WIDE_KEYS>;
    const Tile tile = a.tile();
    WideStage(0).template start<WIDE_THREADS>(a, tile, tile.from);
    WideQueries<SIZE> queries = {};
    queries.load(a, tile);

    await_wide_stage();
    queries.start_scoring(WideStage(0).keys);
    if (tile.from + WIDE_KEYS < tile.to) WideStage(1).template start<WIDE_THREADS>(a, tile, tile.from + WIDE_KEYS);
    finish_products<0>(queries.scores);
    queries.mask(queries.scores, tile.from, tile.to, a.window);
    queries.weigh(queries.scores);
    queries.prepare(queries.scores, queries.weights);

    int weighed = 0;
    for (int first = tile.from + WIDE_KEYS; first < tile.to; first += WIDE_KEYS) {
        const int arriving = (weighed + 1) % WIDE_STAGES, unused = (weighed + 2) % WIDE_STAGES;
        await_wide_stage();
        queries.start_scoring(WideStage(arriving).keys);
        queries.start_adding(WideStage(weighed).values);
        if (first + WIDE_KEYS < tile.to) WideStage(unused).template start<WIDE_THREADS>(a, tile, first + WIDE_KEYS);
        finish_products<1>(queries.scores);
        queries.mask(queries.scores, first, tile.to, a.window);
        // This always holds. Without a branch, the assembler moves the next wait above the softmax that it should hide.
        if (a.block_size > 0) queries.weigh(queries.scores);
        finish_products<0>(queries.sum);
        queries.prepare(queries.scores, queries.weights);
        weighed = arriving;
    }
    queries.start_adding(WideStage(weighed).values);
    finish_products<0>(queries.sum);
    queries.write(a, tile);
}

ATTENTION_KERNEL(attend_wide, WIDE_THREADS, 64, 1)
ATTENTION_KERNEL(attend_wide, WIDE_THREADS, 128, 1)
