// What is done with the sums of a matmul or a reduction. The host defines FUSION where an activation is fused.
#pragma once
#include "activation.cuh"

// In the order of the Rust enum.
enum Fusion { NO_FUSION, ACTIVATE, ACTIVATE_BACKWARD };

#ifndef FUSION
#define FUSION NO_FUSION
#endif

// With `x = alpha · sums + bias`:
//   NO_FUSION          out = x + beta · addend
//   ACTIVATE           preactivation = x, and out = activation(x)
//   ACTIVATE_BACKWARD  x is the gradient of an activation's output, and `preactivation` is replaced by its own gradient
// All buffers but `bias` have the type of `out`. `bias` and `addend` may be null.
struct Epilogue {
    TaggedPointer out, addend, preactivation;
    const float* bias;
    // Of `out`. With SwiGLU, `preactivation`, `bias` and the sums of ACTIVATE have twice the columns.
    int rows, columns, stride;
    float alpha, beta;
    int padding;

    // The elements of the pack at (row, column) that are inside `out`, which may be more than PACK, or none.
    DEVICE int count_elements(int row, int column) const { return row < rows ? columns - column : 0; }

    template <class T> DEVICE T* locate_preactivation(int row, int column) const {
        return preactivation.as<T>() + i64(row) * stride * (IS_GATED ? 2 : 1) + column;
    }

    DEVICE Preactivation load_bias(int column) const {
        int count = bias ? columns - column : 0;
        return {load_unaligned(bias + column, count), IS_GATED && FUSION == ACTIVATE ? load_unaligned(bias + columns + column, count) : Pack<>{}};
    }

    // What `finish` needs from memory. It is a step of its own so that several packs can be loaded at once.
    template <class T, int KIND> DEVICE Preactivation load_input(int row, int column) const {
        int count = count_elements(row, column);
        if constexpr (KIND == NO_FUSION) return {load(addend.as<T>() + i64(row) * stride + column, addend ? count : 0)};
        else if constexpr (KIND == ACTIVATE) return {};
        else return Preactivation::load(locate_preactivation<T>(row, column), columns, count);
    }

    template <class T, int KIND>
    DEVICE void finish(int row, int column, Preactivation sums, const Preactivation& biases, const Preactivation& input) const {
        int count = count_elements(row, column);
        UNROLL for (int i = 0; i < PACK; i++) {
            sums.x[i] = fmaf(alpha, sums.x[i], biases.x[i]);
            sums.up[i] = fmaf(alpha, sums.up[i], biases.up[i]);
            if constexpr (KIND == NO_FUSION) sums.x[i] = fmaf(beta, input.x[i], sums.x[i]);
        }
        if constexpr (KIND == ACTIVATE_BACKWARD) {
            input.compute_gradient(sums.x).store(locate_preactivation<T>(row, column), columns, count);
        } else {
            if constexpr (KIND == ACTIVATE) sums.store(locate_preactivation<T>(row, column), columns, count);
            store(out.as<T>() + i64(row) * stride + column, count, KIND == ACTIVATE ? sums.activate() : sums.x);
        }
    }

    // All three steps for one pack, in a kernel that has no SwiGLU.
    template <class T> DEVICE void finish_pack(int row, int column, const Pack<>& sums) const {
        finish<T, FUSION>(row, column, {sums}, load_bias(column), load_input<T, FUSION>(row, column));
    }
};
