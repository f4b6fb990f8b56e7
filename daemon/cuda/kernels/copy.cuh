// Copies the leading slots of many blocks at once.
#pragma once

constexpr int COPY_THREADS = 256;

struct BlockCopy {
    int from, to, slots;
};

// A block of threads for each copy and layer. No copy writes what another reads or writes.
KERNEL(COPY_THREADS) copy_blocks(Span<bf16> pool, Span<BlockCopy> copies, int layers, int block_size, int line_width) {
    await_earlier_kernels();
    const BlockCopy copy = copies[blockIdx.x / layers];
    const size_t layer = blockIdx.x % layers, part = static_cast<size_t>(block_size) * line_width;
    const size_t from = (static_cast<size_t>(copy.from) * layers + layer) * part;
    const size_t to = (static_cast<size_t>(copy.to) * layers + layer) * part;
    for (int i = threadIdx.x * 8; i < copy.slots * line_width; i += COPY_THREADS * 8) {
        pool.vector(to + i) = pool.vector(from + i);
    }
}
