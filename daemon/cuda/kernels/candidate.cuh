// The order of logits, for choosing tokens and experts.
#pragma once

// A candidate is a logit and its token in one number, which is greater for the likelier and then for the lower token.
// Zero is none.
INLINE u64 candidate(float logit, int token) {
    const uint32_t bits = __float_as_uint(logit + 0.0f), ordered = bits >> 31 ? ~bits : bits | 0x80000000u;
    return logit == logit ? static_cast<u64>(ordered) << 32 | ~static_cast<uint32_t>(token) : 0;
}

INLINE uint32_t token_of(u64 candidate) { return ~static_cast<uint32_t>(candidate); }

INLINE float logit_of(u64 candidate) {
    const uint32_t ordered = candidate >> 32;
    return __uint_as_float(ordered >> 31 ? ordered & 0x7fffffffu : ~ordered);
}
