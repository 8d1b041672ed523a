// Rotary position embeddings, which pair element `i` of a head with element `i + head_dim / 2`.
#pragma once
#include "common.cuh"

// Disabled if `cos_sin_cache` is null.
struct Rope {
    // [context, head_dim]: a position's cosines, then its sines.
    const float* cos_sin_cache;
    BatchPositions positions;
};

// The angles of one pack of a head.
struct Rotation {
    Pack<> cos, sin;

    // `column` is within the first half of `heads.width`.
    DEVICE static Rotation load(const Rope& rope, const Rows& heads, u32 row, int column, int count) {
        const float* cosines = rope.cos_sin_cache + i64(rope.positions.get_position(row / heads.group)) * heads.width + column;
        return {::load(cosines, count), ::load(cosines + heads.width / 2, count)};
    }

    // `sign` is -1 for a head's first half and 1 for its second, and the opposite in the backward pass.
    DEVICE Pack<> apply(Pack<> x, const Pack<>& partner, float sign) const {
        UNROLL for (int i = 0; i < PACK; i++) x[i] = x[i] * cos[i] + sign * partner[i] * sin[i];
        return x;
    }
};
