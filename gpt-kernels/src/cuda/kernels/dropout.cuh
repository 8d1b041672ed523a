// The masks of `dropout_keeps`, which are the same on every backend.
#pragma once
#include "common.cuh"

constexpr u32 GOLDEN_RATIO = 0x9e3779b9;

DEVICE u32 mix_bits(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

// Disabled if `keys` is null.
struct Dropout {
    const u32* keys;
    // The lowest hash that keeps its element.
    int threshold;
    float gain;
    u32 site;
    // The rows of a sequence.
    int length;

    DEVICE u32 get_sequence_seed(int sequence) const { return keys ? mix_bits(keys[sequence] ^ site * GOLDEN_RATIO) : 0; }
    DEVICE static u32 get_row_seed(u32 sequence_seed, u32 row) { return mix_bits(sequence_seed ^ row); }
    DEVICE bool is_kept(u32 row_seed, u32 column) const { return int(mix_bits(column * GOLDEN_RATIO ^ row_seed)) >= threshold; }
};

// The mask of one row of the residual stream, whose columns count through all the elements of a sequence.
struct RowMask {
    const Dropout& dropout;
    u32 seed = 0, first_column = 0;

    DEVICE RowMask(const Dropout& dropout, u32 row, int width) : dropout(dropout) {
        if (!dropout.keys) return;
        seed = Dropout::get_row_seed(dropout.get_sequence_seed(row / dropout.length), 0);
        first_column = row % dropout.length * width;
    }

    DEVICE Pack<> apply(Pack<> x, int column) const {
        if (!dropout.keys) return x;
        UNROLL for (int i = 0; i < PACK; i++) x[i] *= dropout.is_kept(seed, first_column + column + i) ? dropout.gain : 0;
        return x;
    }
};
