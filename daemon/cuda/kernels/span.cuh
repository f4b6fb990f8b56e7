// Memory as the kernels see it: every access goes through a span, so that the emulator can check it.
#pragma once

using bf16 = uint16_t;
using u64 = unsigned long long;

// The widest access: eight bf16.
struct alignas(16) Vector {
    uint32_t pairs[4];
};

template <class T>
struct Span {
    T* data;
    size_t bytes;

    // The memory at an index, as a wider type.
    template <class Wide, class Index>
    INLINE Wide& as(Index index) const {
        check_access(static_cast<size_t>(index) * sizeof(T), sizeof(Wide), alignof(Wide), bytes, data);
        return *reinterpret_cast<Wide*>(data + index);
    }

    template <class Index>
    INLINE T& operator[](Index index) const {
        return as<T>(index);
    }

    template <class Index>
    INLINE Vector& vector(Index index) const {
        return as<Vector>(index);
    }
};

// Where a row of the batch is: its position in its sequence, and its line in a layer that begins its block.
struct Place {
    int position, line;
};
