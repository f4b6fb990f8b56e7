// Matrices in shared memory, laid out as the matrix instructions want them.
#pragma once

// Bands of 64 columns, one after another. In a band, each row has its eight vectors in another order, which puts the
// eight rows of a matrix load into different banks.
template <int ROWS, int COLUMNS>
struct Staged {
    Span<bf16> values;

    // The nth of several.
    INLINE explicit Staged(int nth) : values(shared<bf16>(nth * ROWS * COLUMNS * sizeof(bf16), ROWS * COLUMNS)) {}

    INLINE Vector& at(unsigned row, unsigned column) const {
        return values.vector((column / 64 * ROWS + row) * 64 + (column % 64 / 8 ^ row % 8) * 8);
    }
};
