// A recurrent layer: a causal convolution of each channel, a scan of each value head's matrix, and a gated norm.
//
// A row of the input has the channels, a gate for each value of the result, and then either a factor for each channel,
// or a step and perhaps a strength for each value head. The scan goes token by token, with its matrices in registers.
#pragma once

#include "numbers.cuh"
#include "reduce.cuh"

constexpr int RECURRENCE_THREADS = 128;
// So many neighbouring lanes share a column of a matrix, and each has up to so many of its rows.
constexpr int COLUMN_LANES = 4, LANE_KEYS = 32;

// Its rows end with its last save, which is its own state. That is also read, unless the sequence is new.
struct Sequence {
    int first_row, first_save, last_save, is_new;
};

// The state after the rows before `end` goes to the blocks that are listed from `table` on.
struct Save {
    int end, table;
};

// A place in a state, which is one array of floats laid end to end over its blocks.
struct StateCursor {
    Span<bf16> pool;
    Span<int> tables;
    int block_floats, entry, within;

    INLINE StateCursor(Span<bf16> pool, Span<int> tables, int block_floats, int table, int index)
        : pool(pool), tables(tables), block_floats(block_floats), entry(table + index / block_floats),
          within(index % block_floats) {}

    INLINE float& value() const {
        return pool.as<float>(2 * (static_cast<size_t>(tables[entry]) * block_floats + within));
    }

    INLINE void advance(int floats) {
        for (within += floats; within >= block_floats; within -= block_floats) entry++;
    }
};

INLINE float silu(float value) { return value * sigmoid(value); }

// One channel's inputs, in the rows of a sequence and in its state before them.
struct Channel {
    Span<float> input;
    Span<bf16> pool;
    Span<int> tables;
    int stride, channels, taps, block_floats, state_start, has_factors, channel;

    INLINE float& kept(int table, int tap) const {
        return StateCursor(pool, tables, block_floats, table, state_start + tap * channels + channel).value();
    }

    INLINE float at(int row, const Sequence& sequence, int own_table) const {
        if (row < sequence.first_row) {
            return sequence.is_new ? 0.0f : kept(own_table, row - sequence.first_row + taps - 1);
        }
        const size_t index = static_cast<size_t>(row) * stride + channel;
        return has_factors ? input[index] * input[index + 2 * channels] : input[index];
    }
};

// A thread for each row and channel. `owners` has each row's sequence, and `bias` may be empty. With no scan to follow,
// `convolved` is empty, and the gated result goes to `out`.
KERNEL(RECURRENCE_THREADS)
convolve(Span<float> input, Span<bf16> pool, Span<int> tables, Span<Sequence> sequences, Span<Save> saves,
         Span<int> owners, Span<float> weights, Span<float> bias, Span<float> convolved, Span<bf16> out, int stride,
         int channels, int taps, int block_floats, int state_start, int has_factors) {
    await_earlier_kernels();
    const int index = blockIdx.x * RECURRENCE_THREADS + threadIdx.x, row = index / channels, channel = index % channels;
    if (row >= static_cast<int>(owners.bytes / sizeof(int))) return;
    const Channel inputs = {input, pool, tables, stride, channels, taps, block_floats, state_start, has_factors, channel};
    const Sequence sequence = sequences[owners[row]];
    const int own_table = saves[sequence.last_save].table;
    float total = bias.bytes > 0 ? bias[channel] : 0.0f;
    for (int tap = 0; tap < taps; tap++) {
        total += weights[tap * channels + channel] * inputs.at(row + 1 - taps + tap, sequence, own_table);
    }
    if (has_factors) {
        out[index] = narrow(total * input[static_cast<size_t>(row) * stride + channels + channel]);
    } else {
        convolved[index] = silu(total);
    }
}

// A thread for each sequence and channel. Old inputs move towards the start, so none is replaced before it is read.
KERNEL(RECURRENCE_THREADS, 4)
save_inputs(Span<float> input, Span<bf16> pool, Span<int> tables, Span<Sequence> sequences, Span<Save> saves,
            int stride, int channels, int taps, int block_floats, int state_start, int has_factors) {
    await_earlier_kernels();
    const int index = blockIdx.x * RECURRENCE_THREADS + threadIdx.x, channel = index % channels;
    if (index / channels >= static_cast<int>(sequences.bytes / sizeof(Sequence))) return;
    const Channel inputs = {input, pool, tables, stride, channels, taps, block_floats, state_start, has_factors, channel};
    const Sequence sequence = sequences[index / channels];
    const int own_table = saves[sequence.last_save].table;
    for (int nth = sequence.first_save; nth <= sequence.last_save; nth++) {
        const Save save = saves[nth];
        for (int tap = 0; tap < taps - 1; tap++) {
            inputs.kept(save.table, tap) = inputs.at(save.end + 1 - taps + tap, sequence, own_table);
        }
    }
}

// A lane's rows of one column of a matrix.
struct Column {
    int key_size, value_size;
    float rows[LANE_KEYS];

    INLINE static int key(int nth) { return nth * COLUMN_LANES + threadIdx.x % COLUMN_LANES; }

    // `cursor` is at the first of them.
    template <bool IS_WRITTEN>
    INLINE void move(StateCursor cursor) {
#pragma unroll
        for (int nth = 0; nth < LANE_KEYS; nth++) {
            if (key(nth) < key_size) {
                if (IS_WRITTEN) cursor.value() = rows[nth];
                if (!IS_WRITTEN) rows[nth] = cursor.value();
            }
            cursor.advance(COLUMN_LANES * value_size);
        }
    }

    // The lane's part of a key or a query. Gives what brings the whole to a length of one.
    INLINE float read(float (&part)[LANE_KEYS], Span<float> convolved, size_t first) const {
        float squares = 0.0f;
#pragma unroll
        for (int nth = 0; nth < LANE_KEYS; nth++) {
            part[nth] = key(nth) < key_size ? convolved[first + key(nth)] : 0.0f;
            squares += part[nth] * part[nth];
        }
        return rsqrtf(over_lanes<COLUMN_LANES>(squares, Sum()) + 1e-6f);
    }

    INLINE float dot(const float (&part)[LANE_KEYS]) const {
        float products = 0.0f;
#pragma unroll
        for (int nth = 0; nth < LANE_KEYS; nth++) products += part[nth] * rows[nth];
        return over_lanes<COLUMN_LANES>(products, Sum());
    }

    INLINE void update(float decay, const float (&part)[LANE_KEYS], float change) {
#pragma unroll
        for (int nth = 0; nth < LANE_KEYS; nth++) rows[nth] = rows[nth] * decay + part[nth] * change;
    }
};

// A block for each sequence, value head and 32 of its columns. This is Mamba-2 if there are `skips`, and else Gated
// DeltaNet.
KERNEL(RECURRENCE_THREADS)
scan(Span<float> input, Span<bf16> pool, Span<int> tables, Span<Sequence> sequences, Span<Save> saves,
     Span<float> convolved, Span<float> log_rates, Span<float> step_bias, Span<float> skips, Span<float> scanned,
     int stride, int key_heads, int value_heads, int key_size, int value_size, int block_floats, int matrices_start) {
    await_earlier_kernels();
    constexpr int COLUMNS = RECURRENCE_THREADS / COLUMN_LANES;
    const int strips = (value_size + COLUMNS - 1) / COLUMNS, head = blockIdx.x / strips % value_heads;
    const Sequence sequence = sequences[blockIdx.x / strips / value_heads];
    // Lanes past the last column take part in the shuffles, and touch no state.
    const int wanted = blockIdx.x % strips * COLUMNS + threadIdx.x / COLUMN_LANES;
    const bool is_present = wanted < value_size, is_delta = skips.bytes == 0;
    const int column = is_present ? wanted : 0;

    const int key_width = key_heads * key_size, width = value_heads * value_size, channels = 2 * key_width + width;
    const int key_head = head / (value_heads / key_heads) * key_size, place = head * value_size + column;
    const int first_query = key_head + (is_delta ? 0 : width + key_width);
    const int first_key = key_head + (is_delta ? key_width : width), first_value = is_delta ? 2 * key_width : 0;
    const int first_float = matrices_start + (head * key_size + Column::key(0)) * value_size + column;
    const auto cursor = [&](int save) { return StateCursor(pool, tables, block_floats, saves[save].table, first_float); };
    const float rate = expf(log_rates[head]);

    Column matrix = {key_size, value_size, {}};
    if (is_present && !sequence.is_new) matrix.move<false>(cursor(sequence.last_save));
    int row = sequence.first_row;
    for (int save = sequence.first_save; save <= sequence.last_save; save++) {
        for (const int end = saves[save].end; row < end; row++) {
            const size_t own = static_cast<size_t>(row) * channels;
            const size_t steps = static_cast<size_t>(row) * stride + channels + width;
            float key[LANE_KEYS], query[LANE_KEYS];
            const float key_scale = matrix.read(key, convolved, own + first_key);
            const float query_scale = matrix.read(query, convolved, own + first_query) * rsqrtf(key_size);
            const float value = convolved[own + first_value + place], raw_step = input[steps + head] + step_bias[head];
            const float step = fmaxf(raw_step, 0.0f) + log1pf(expf(-fabsf(raw_step))), decay = expf(-rate * step);
            float change = step * value;
            if (is_delta) {
                const float recalled = matrix.dot(key) * decay * key_scale;
                change = sigmoid(input[steps + value_heads + head]) * (value - recalled) * key_scale;
            }
            matrix.update(decay, key, change);
            const float product = matrix.dot(query);
            const float result = is_delta ? product * query_scale : product + skips[head] * value;
            if (is_present && Column::key(0) == 0) scanned[static_cast<size_t>(row) * width + place] = result;
        }
        if (is_present) matrix.move<true>(cursor(save));
    }
}

// A block for each row and each `group` values that are normalised together, before or after they are gated. A gain that
// is shorter than the row repeats.
KERNEL(RECURRENCE_THREADS)
gate_scanned(Span<float> input, Span<float> scanned, Span<float> gain, Span<bf16> out, int stride, int channels,
             int width, int group, int gates_first, float epsilon) {
    await_earlier_kernels();
    const size_t row = blockIdx.x / (width / group);
    const int first = blockIdx.x % (width / group) * group, gains = gain.bytes / sizeof(float);
    const auto gate = [&](int place) { return silu(input[row * stride + channels + place]); };
    float squares = 0.0f;
    for (int place = first + threadIdx.x; place < first + group; place += RECURRENCE_THREADS) {
        const float value = scanned[row * width + place] * (gates_first ? gate(place) : 1.0f);
        squares += value * value;
    }
    const float scale = rsqrtf(over_block<RECURRENCE_THREADS>(squares, Sum()) / group + epsilon);
    for (int place = first + threadIdx.x; place < first + group; place += RECURRENCE_THREADS) {
        out[row * width + place] = narrow(scanned[row * width + place] * gate(place) * scale * gain[place % gains]);
    }
}
