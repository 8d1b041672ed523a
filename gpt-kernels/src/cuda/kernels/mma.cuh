// Matrix multiply-accumulate on tiles. Matmul and attention are written once, on top of this.
//
// bf16 tiles are multiplied by `mma.sync` from sm_80 on. Otherwise each lane computes with FMAs the sums that the
// tensor cores would have given it.
#pragma once
#include "tile.cuh"

#define TENSOR_CORES (BF16_ELEMENTS && __CUDA_ARCH__ >= 800)

// The rows and the columns of a fragment.
constexpr int FRAGMENT = 16;

// A lane's eight of 16 x 16 sums. Four consecutive lanes share two rows, one in each half of the fragment.
struct AccumulatorFragment : Pack<8> {
    DEVICE static constexpr int get_half(int i) { return i / 2 % 2; }
    DEVICE static int get_row(int i) { return get_lane() / 4 + 8 * get_half(i); }
    DEVICE static int get_column(int i) { return get_lane() % 4 * 2 + i % 2 + 8 * (i / 4); }
};

#if TENSOR_CORES

// The depth of one MMA.
constexpr int MMA_DEPTH = 16;

// 16 indices of an operand, MMA_DEPTH deep.
struct LeftFragment {
    u32 pairs[4];

    template <bool TRANSPOSED, class Tile> DEVICE static LeftFragment load(const Tile& tile, int index, int depth) {
        index += get_lane() / 8 % 2 * 8;
        depth += get_lane() / 16 * 8;
        (TRANSPOSED ? depth : index) += get_lane() % 8;
        LeftFragment fragment;
        load_matrices<TRANSPOSED>(fragment.pairs, &tile.template at_depth<TRANSPOSED>(index, depth));
        return fragment;
    }

    // Each lane already holds the elements that it needs.
    DEVICE static LeftFragment convert(const AccumulatorFragment& sums, int) {
        LeftFragment fragment;
        UNROLL for (int i = 0; i < 4; i++) fragment.pairs[i] = to_bf16_pair(sums[2 * i], sums[2 * i + 1]);
        return fragment;
    }

    // Adds the sum of each of the lane's two rows to `sums[2 · half]`.
    DEVICE void add_row_sums(Pack<4>& sums) const {
        constexpr u32 BF16_ONES = 0x3f803f80;
        run_warp_mma(sums.at, pairs, BF16_ONES, BF16_ONES);
    }
};

using RightFragment = LeftFragment;

DEVICE void accumulate(AccumulatorFragment& sums, const LeftFragment& left, const RightFragment& right) {
    run_warp_mma(&sums[0], left.pairs, right.pairs[0], right.pairs[2]);
    run_warp_mma(&sums[4], left.pairs, right.pairs[1], right.pairs[3]);
}

#else

constexpr int MMA_DEPTH = 4;

// The two rows of this lane's sums.
struct LeftFragment {
    float at[2][MMA_DEPTH];

    template <bool TRANSPOSED, class Tile> DEVICE static LeftFragment load(const Tile& tile, int index, int depth) {
        LeftFragment fragment;
        UNROLL for (int half = 0; half < 2; half++) UNROLL for (int k = 0; k < MMA_DEPTH; k++)
            fragment.at[half][k] = to_float(tile.template at_depth<TRANSPOSED>(index + AccumulatorFragment::get_row(2 * half), depth + k));
        return fragment;
    }

    DEVICE static LeftFragment convert(const AccumulatorFragment& sums, int depth) {
        LeftFragment fragment;
        UNROLL for (int half = 0; half < 2; half++) UNROLL for (int k = depth; k < depth + MMA_DEPTH; k++)
            fragment.at[half][k - depth] = __shfl_sync(ALL_LANES, sums[k / 8 * 4 + 2 * half + k % 2], k % 8 / 2, 4);
        return fragment;
    }

    DEVICE void add_row_sums(Pack<4>& sums) const {
        UNROLL for (int half = 0; half < 2; half++) UNROLL for (int k = 0; k < MMA_DEPTH; k++) sums[2 * half] += at[half][k];
    }
};

// The four columns of this lane's sums.
struct RightFragment {
    float at[4][MMA_DEPTH];

    template <bool TRANSPOSED, class Tile> DEVICE static RightFragment load(const Tile& tile, int index, int depth) {
        RightFragment fragment;
        UNROLL for (int j = 0; j < 4; j++) UNROLL for (int k = 0; k < MMA_DEPTH; k++) {
            int column = AccumulatorFragment::get_column(j / 2 * 4 + j % 2);
            fragment.at[j][k] = to_float(tile.template at_depth<TRANSPOSED>(index + column, depth + k));
        }
        return fragment;
    }
};

DEVICE void accumulate(AccumulatorFragment& sums, const LeftFragment& left, const RightFragment& right) {
    UNROLL for (int k = 0; k < MMA_DEPTH; k++) UNROLL for (int i = 0; i < 8; i++)
        sums[i] = fmaf(left.at[AccumulatorFragment::get_half(i)][k], right.at[i / 4 * 2 + i % 2][k], sums[i]);
}

#endif

// `sums[16·M, 16·N] += left · right` over DEPTH, from the index `right_index` on. `load_left(m, depth)` gives
// fragments of the left operand. UNROLLED is for a left operand in registers.
template <int DEPTH, bool RIGHT_TRANSPOSED, bool UNROLLED = TENSOR_CORES, int M, int N, class LoadLeft, class Tile>
DEVICE void run_mma(AccumulatorFragment (&sums)[M][N], LoadLeft load_left, const Tile& right, int right_index = 0) {
    constexpr int STEPS = DEPTH / MMA_DEPTH;
    // Unrolled steps of FMAs would run out of registers.
    constexpr int UNROLL_COUNT = UNROLLED ? STEPS : 1;
    _Pragma("unroll UNROLL_COUNT") for (int depth = 0; depth < DEPTH; depth += MMA_DEPTH) {
        LeftFragment left[M];
        UNROLL for (int m = 0; m < M; m++) left[m] = load_left(m, depth);
        UNROLL for (int n = 0; n < N; n++) {
            auto fragment = RightFragment::load<RIGHT_TRANSPOSED>(right, right_index + n * FRAGMENT, depth);
            UNROLL for (int m = 0; m < M; m++) accumulate(sums[m][n], left[m], fragment);
        }
    }
}

// `sums[16, 16·N] += left[16, 16·K] · right[16·K, 16·N]`, where `left` is the result of an earlier MMA.
template <int N, int K, class Tile>
DEVICE void run_chained_mma(AccumulatorFragment (&sums)[1][N], const AccumulatorFragment (&left)[1][K], const Tile& right) {
    auto convert = [&](int, int depth) { return LeftFragment::convert(left[0][depth / FRAGMENT], depth % FRAGMENT); };
    run_mma<K * FRAGMENT, true, true>(sums, convert, right);
}
