// The MLP's activation functions. The host defines ACTIVATION where one is used.
#pragma once
#include "common.cuh"

// In the order of the Rust enum.
enum Activation { GELU, GELU_TANH, RELU, SWIGLU };

#ifndef ACTIVATION
#define ACTIVATION RELU
#endif

// A row of inputs holds the gates, and then the values that they multiply.
constexpr bool IS_GATED = ACTIVATION == SWIGLU;

struct Activated {
    float value, derivative;
};

// For SwiGLU it is the gate's SiLU.
DEVICE Activated evaluate_activation(float x) {
    constexpr float SQRT_2_OVER_PI = 0.79788456f;
    if constexpr (ACTIVATION == RELU) {
        return {fmaxf(x, 0), float(x > 0)};
    } else if constexpr (ACTIVATION == GELU) {
        float cdf = 0.5f + 0.5f * erff(x * 0.70710678f);
        return {x * cdf, cdf + x * (SQRT_2_OVER_PI / 2) * fast_exp2(-0.5f * LOG2_E * x * x)};
    } else {
        // Both are x · sigmoid(A·x + B·x³), since (1 + tanh(u)) / 2 is sigmoid(2u).
        constexpr float A = IS_GATED ? 1 : 2 * SQRT_2_OVER_PI, B = A * 0.044715f;
        float exponent = IS_GATED ? -LOG2_E : fmaf(x * x, -LOG2_E * B, -LOG2_E * A);
        float sigmoid = fast_reciprocal(1 + fast_exp2(x * exponent)), value = x * sigmoid;
        return {value, fmaf(fmaf(-value, sigmoid, value), IS_GATED ? 1 : fmaf(x * x, 3 * B, A), sigmoid)};
    }
}

// The inputs of a pack of outputs. Only SwiGLU uses `up`, which is `hidden` elements after `x`.
struct Preactivation {
    Pack<> x, up;

    template <class T> DEVICE static Preactivation load(const T* from, int hidden, int count) {
        return {::load(from, count), IS_GATED ? ::load(from + hidden, count) : Pack<>{}};
    }

    template <class T> DEVICE void store(T* to, int hidden, int count) const {
        ::store(to, count, x);
        if constexpr (IS_GATED) ::store(to + hidden, count, up);
    }

    DEVICE Pack<> activate() const {
        Pack<> out;
        UNROLL for (int i = 0; i < PACK; i++) out[i] = evaluate_activation(x[i]).value * (IS_GATED ? up[i] : 1);
        return out;
    }

    DEVICE Preactivation compute_gradient(const Pack<>& d_out) const {
        Preactivation d;
        UNROLL for (int i = 0; i < PACK; i++) {
            Activated activated = evaluate_activation(x[i]);
            d.x[i] = d_out[i] * activated.derivative * (IS_GATED ? up[i] : 1);
            d.up[i] = d_out[i] * activated.value;
        }
        return d;
    }
};
