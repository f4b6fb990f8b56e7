// Matrices in shared memory, laid out as the matrix instructions want them.
#pragma once

// Bands of 64 columns, one after another. In a band, each row has its eight vectors in another order, which puts the
// eight rows of a matrix load into different banks.
template <int ROWS, int COLUMNS>
struct Staged {
    static constexpr int BANDS = (COLUMNS + 63) / 64, COUNT = BANDS * ROWS * 64;
    Span<bf16> values;

    // After so many values of others.
    INLINE explicit Staged(int first) : values(shared<bf16>(first * sizeof(bf16), COUNT)) {}

    INLINE Vector& at(unsigned row, unsigned column) const {
        return values.vector((column / 64 * ROWS + row) * 64 + (column % 64 / 8 ^ row % 8) * 8);
    }
};
