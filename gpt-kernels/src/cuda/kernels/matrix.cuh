// A matrix in global memory.
#pragma once
#include "common.cuh"

enum Storage { F32, BF16, F16, INT8 };

// The columns of a panel.
constexpr int PANEL = 16;
// The inputs whose int8 levels are interleaved.
constexpr int GROUP = 4 * PANEL;

// Row-major if `panel_stride` is PANEL. Otherwise these are weights as the CPU packs them, so that a model's image is
// used as it is: a row for each input, and a panel for each PANEL outputs.
struct Matrix {
    const char* data;
    int rows, columns, row_stride, panel_stride;
    Storage storage;
    // Whether every row starts on 16 bytes.
    int is_aligned;

    // No matrix has 2³¹ elements.
    DEVICE u32 get_offset(u32 row, u32 column) const {
        // Matmuls in bf16 take no panels.
        if constexpr (BF16_ELEMENTS) return row * row_stride + column;
        else return row * row_stride + column / PANEL * panel_stride + column % PANEL;
    }

    // In int8, a weight is `centers[input] + spreads[input] · scales[output] · level`. A panel is its scales and then
    // steps, in which an output's word holds the inputs i, i + 16, i + 32 and i + 48 of a group.
    DEVICE const float* get_centers() const { return (const float*)data; }
    DEVICE const float* get_spreads() const { return get_centers() + div_ceil(rows, GROUP) * GROUP; }
    DEVICE const float* get_scales(int column) const { return get_centers() + 2 * div_ceil(rows, GROUP) * GROUP + get_offset(0, column); }

    // N consecutive elements within a panel. Those outside the matrix are 0.
    template <int N> DEVICE Pack<N> load(int row, int column) const {
        int count = row < rows ? columns - column : 0;
        if (storage == F32) return load_unaligned<N>((const float*)data + get_offset(row, column), count);
        if (storage == BF16) return load_unaligned<N>((const bf16*)data + get_offset(row, column), count);
        if (storage == F16) return load_unaligned<N>((const f16*)data + get_offset(row, column), count);
        const float* scales = get_scales(column);
        auto levels = (const signed char*)(scales + PANEL * (1 + row / GROUP * PANEL + row % PANEL)) + row % GROUP / PANEL;
        Pack<N> pack;
        UNROLL for (int i = 0; i < N; i++)
            pack[i] = i < count ? get_centers()[row] + get_spreads()[row] * (scales[i] * levels[4 * i]) : 0;
        return pack;
    }
};
