// Paged attention on tensor cores.
//
// One kernel serves prompts, decoding and shared prefixes. A tile is up to 64 queries that use one KV head, and a range
// of one block table's positions. The queries may be of different requests, which is how a shared prefix is read once.
// A row that is in several tiles gets a partial result from each, and `merge_partials` joins them.
#pragma once

#include "reduce.cuh"

constexpr int ATTENTION_THREADS = 128;
// Keys in one stage of shared memory. While one stage is used, the other is filled.
constexpr int KEYS = 64;

struct Tile {
    int first_member, members, table, from, to;
};

// A row in a tile. Without a partial (-1), the tile has all of the row's context.
struct Member {
    int row, partial;
};

struct Merge {
    int row, first_partial, partials;
};

struct Attention {
    Span<bf16> queries, pool, out;
    Span<Place> places;
    Span<int> tables;
    Span<Tile> tiles;
    Span<Member> members;
    Span<float> partials, log_sums;
    int layer_line, block_lines, block_size, heads, kv_heads, window;
};

// Padding puts the eight rows of a matrix load into different banks.
template <int SIZE>
constexpr int STRIDE = SIZE + 8;

// The keys (part 0) or values (part 1) of a stage.
template <int SIZE>
INLINE Span<bf16> staged(int stage, int part) {
    return shared<bf16>((stage * 2 + part) * KEYS * STRIDE<SIZE> * sizeof(bf16), KEYS * STRIDE<SIZE>);
}

// Slots past the tile's end hold leftovers that may not be numbers, so zeros take their place.
template <int SIZE>
INLINE void start_stage(const Attention& a, const Tile& tile, int kv_head, int first, int stage) {
    const Span<bf16> keys = staged<SIZE>(stage, 0), values = staged<SIZE>(stage, 1);
#pragma unroll
    for (int round = 0; round < KEYS * 8 / ATTENTION_THREADS; round++) {
        const int key = round * ATTENTION_THREADS / 8 + threadIdx.x / 8;
        const bool is_present = first + key < tile.to;
        const unsigned position = is_present ? first + key : first, block_size = a.block_size;
        const size_t line = a.tables[tile.table + position / block_size] * a.block_lines + a.layer_line +
                            position % block_size;
        const size_t from = (line * 2 * a.kv_heads + kv_head) * SIZE;
#pragma unroll
        for (int part = 0; part < SIZE / 64; part++) {
            const int column = part * 64 + threadIdx.x % 8 * 8, to = key * STRIDE<SIZE> + column;
            start_copy(keys.vector(to), a.pool.vector(from + column), is_present);
            start_copy(values.vector(to), a.pool.vector(from + a.kv_heads * SIZE + column), is_present);
        }
    }
}

// A warp has 16 queries. As the matrix instruction lays them out, a lane has two of them, lane / 4 and 8 further on,
// and of each 8 columns the two from lane % 4 * 2.
template <int SIZE>
struct Queries {
    uint32_t values[SIZE / 16][4];
    int position[2];
    float greatest[2], total[2];
    float sum[SIZE / 8][4];

    INLINE void score(float (&scores)[KEYS / 8][4], Span<bf16> keys) const {
        const int lane = threadIdx.x % WARP, start = (lane / 16 * 8 + lane % 8) * STRIDE<SIZE> + lane / 8 % 2 * 8;
#pragma unroll
        for (int depth = 0; depth < SIZE / 16; depth++) {
#pragma unroll
            for (int key = 0; key < KEYS / 16; key++) {
                uint32_t b[4];
                load_matrices(b, keys.vector(start + key * 16 * STRIDE<SIZE> + depth * 16));
                multiply_add(scores[2 * key], values[depth], b[0], b[1]);
                multiply_add(scores[2 * key + 1], values[depth], b[2], b[3]);
            }
        }
    }

    // Hides the keys that come after a query, before its window or past the tile.
    INLINE void mask(float (&scores)[KEYS / 8][4], int first, int to, int window) const {
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const int newest = position[which] < to ? position[which] : to - 1, oldest = position[which] - window + 1;
            if (oldest <= first && first + KEYS - 1 <= newest) continue;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                const int key = first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
                if (key < oldest || key > newest) scores[i / 2][which * 2 + i % 2] = -INFINITY;
            }
        }
    }

    // Turns scores into weights relative to the greatest so far, and rescales what was summed before.
    INLINE void weigh(float (&scores)[KEYS / 8][4]) {
        // Exponents are in base 2: log2(e) / sqrt(SIZE).
        constexpr float SCALE = 1.4426950409f * (SIZE == 64 ? 0.125f : 0.08838834765f);
#pragma unroll
        for (int which = 0; which < 2; which++) {
            float top = -INFINITY;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) top = fmaxf(top, scores[i / 2][which * 2 + i % 2]);
            top = fmaxf(greatest[which], over_lanes<4>(top, Greatest()) * SCALE);
            const float base = top == -INFINITY ? 0.0f : top, kept = power_of_two(greatest[which] - base);
            greatest[which] = top;
            total[which] *= kept;
#pragma unroll
            for (int i = 0; i < SIZE / 4; i++) sum[i / 2][which * 2 + i % 2] *= kept;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][which * 2 + i % 2];
                score = power_of_two(score * SCALE - base);
                total[which] += score;
            }
        }
    }

    INLINE void add(const float (&weights)[KEYS / 8][4], Span<bf16> staged_values) {
        const int lane = threadIdx.x % WARP, start = lane % 16 * STRIDE<SIZE> + lane / 16 * 8;
#pragma unroll
        for (int key = 0; key < KEYS / 16; key++) {
            const float(&low)[4] = weights[2 * key], (&high)[4] = weights[2 * key + 1];
            const uint32_t a[4] = {pack(low[0], low[1]), pack(low[2], low[3]), pack(high[0], high[1]),
                                   pack(high[2], high[3])};
#pragma unroll
            for (int column = 0; column < SIZE / 16; column++) {
                uint32_t b[4];
                load_matrices_transposed(b, staged_values.vector(start + key * 16 * STRIDE<SIZE> + column * 16));
                multiply_add(sum[2 * column], a, b[0], b[1]);
                multiply_add(sum[2 * column + 1], a, b[2], b[3]);
            }
        }
    }
};

// A block for each tile and KV head.
template <int SIZE>
INLINE void attend(const Attention& a) {
    const Tile tile = a.tiles[blockIdx.x / a.kv_heads];
    const int kv_head = blockIdx.x % a.kv_heads, group = a.heads / a.kv_heads, count = tile.members * group;
    const int first_query = threadIdx.x / WARP * 16, own = first_query + threadIdx.x % WARP / 4;
    const int pair = threadIdx.x % 4 * 2;
    start_stage<SIZE>(a, tile, kv_head, tile.from, 0);

    Queries<SIZE> queries = {};
    Member members[2];
    int heads[2];
#pragma unroll
    for (int which = 0; which < 2; which++) {
        // Lanes past the end repeat the last query, and write nothing.
        const int query = own + 8 * which < count ? own + 8 * which : count - 1;
        members[which] = a.members[tile.first_member + query / group];
        heads[which] = kv_head * group + query % group;
        queries.position[which] = a.places[members[which].row].position;
        queries.greatest[which] = -INFINITY;
        const size_t from = (static_cast<size_t>(members[which].row) * a.heads + heads[which]) * SIZE + pair;
#pragma unroll
        for (int i = 0; i < SIZE / 8; i++) queries.values[i / 2][i % 2 * 2 + which] = a.queries.as<uint32_t>(from + i * 8);
    }

    for (int first = tile.from, stage = 0; first < tile.to; first += KEYS, stage ^= 1) {
        finish_copies();
        __syncthreads();  // This stage has arrived, and no warp still reads the other.
        if (first + KEYS < tile.to) start_stage<SIZE>(a, tile, kv_head, first + KEYS, stage ^ 1);
        if (first_query >= count) continue;
        float scores[KEYS / 8][4] = {};
        queries.score(scores, staged<SIZE>(stage, 0));
        queries.mask(scores, first, tile.to, a.window);
        queries.weigh(scores);
        queries.add(scores, staged<SIZE>(stage, 1));
    }

#pragma unroll
    for (int which = 0; which < 2; which++) {
        const float total = over_lanes<4>(queries.total[which], Sum());
        if (own + 8 * which >= count) continue;
        // A piece that lies wholly outside the row's window has no weight.
        const float share = total == 0.0f ? 0.0f : 1.0f / total;
        const bool is_whole = members[which].partial < 0;
        const size_t head = static_cast<size_t>(is_whole ? members[which].row : members[which].partial) * a.heads +
                            heads[which];
#pragma unroll
        for (int i = 0; i < SIZE / 8; i++) {
            const float x = queries.sum[i][which * 2] * share, y = queries.sum[i][which * 2 + 1] * share;
            if (is_whole) {
                a.out.as<uint32_t>(head * SIZE + i * 8 + pair) = pack(x, y);
            } else {
                a.partials.as<float2>(head * SIZE + i * 8 + pair) = {x, y};
            }
        }
        if (!is_whole && pair == 0) a.log_sums[head] = queries.greatest[which] + log2f(total);
    }
}

#define ATTEND(SIZE)                                                                                                  \
    KERNEL(ATTENTION_THREADS)                                                                                         \
    attend_##SIZE(Span<bf16> queries, Span<bf16> pool, Span<bf16> out, Span<Place> places, Span<int> tables,          \
                  Span<Tile> tiles, Span<Member> members, Span<float> partials, Span<float> log_sums, int layer_line, \
                  int block_lines, int block_size, int heads, int kv_heads, int window) {                             \
        attend<SIZE>({queries, pool, out, places, tables, tiles, members, partials, log_sums, layer_line,             \
                      block_lines, block_size, heads, kv_heads, window});                                             \
    }
ATTEND(64)
ATTEND(128)

// A thread for each two outputs of the rows that have partials.
KERNEL(ATTENTION_THREADS)
merge_partials(Span<Merge> merges, Span<float> partials, Span<float> log_sums, Span<bf16> out, int heads, int size) {
    const int output = (blockIdx.x * ATTENTION_THREADS + threadIdx.x) * 2;
    const int index = output / (heads * size), column = output % (heads * size), head = column / size;
    if (index >= static_cast<int>(merges.bytes / sizeof(Merge))) return;
    const Merge merge = merges[index];
    const size_t first = merge.first_partial, end = first + merge.partials;
    float greatest = -INFINITY, total = 0.0f, x = 0.0f, y = 0.0f;
#pragma unroll 4
    for (size_t partial = first; partial < end; partial++) greatest = fmaxf(greatest, log_sums[partial * heads + head]);
#pragma unroll 4
    for (size_t partial = first; partial < end; partial++) {
        const float weight = power_of_two(log_sums[partial * heads + head] - greatest);
        const float2 values = partials.as<float2>(partial * heads * size + column);
        total += weight;
        x += weight * values.x;
        y += weight * values.y;
    }
    out.as<uint32_t>(static_cast<size_t>(merge.row) * heads * size + column) = pack(x / total, y / total);
}
