// Small arithmetic that several kernels share.
#pragma once

INLINE bf16 narrow(float value) { return static_cast<bf16>(pack(value, 0.0f)); }
INLINE float low_half(uint32_t pair) { return __uint_as_float(pair << 16); }
INLINE float high_half(uint32_t pair) { return __uint_as_float(pair & 0xffff0000u); }
INLINE float sigmoid(float logit) { return 1.0f / (1.0f + expf(-logit)); }

// One formula for SiLU, GELU in its approximation by tanh, and clamped gates.
struct Activation {
    float linear, cubic, limit, shift;

    INLINE float operator()(float gate, float up) const {
        gate = gate > limit ? limit : gate;
        up = up > limit ? limit : up < -limit ? -limit : up;
        return gate / (1.0f + expf(-gate * (linear + cubic * gate * gate))) * (up + shift);
    }
};
