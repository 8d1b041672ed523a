// out[m, n] = epilogue(Σ left(m, k) · right(n, k)), for TILE x TILE sums a block.
//
// The host defines BF16_ELEMENTS, ALIGNED, TILE (64 or 128), FUSION and ACTIVATION.
#include "batch.cuh"
#include "epilogue.cuh"
#include "mma.cuh"

constexpr int THREADS = 2 * TILE;
// The fragments of a warp.
constexpr int M = TILE / 2 / FRAGMENT, N = 2;
constexpr int WARPS_PER_COLUMN = TILE / FRAGMENT / M;
// Of one pipeline step.
constexpr int DEPTH = BF16_ELEMENTS ? 64 : 16;
// sm_75 has 64 KB of shared memory. Later cards have at least 100 KB: one large tile, or two small ones.
constexpr int STAGES = __CUDA_ARCH__ < 800 ? 2 : 3;
// Consecutive blocks take this many tiles of one column, so that both operands are reused in L2.
constexpr int TILE_GROUP = 8;

// The operands whose depth runs along their rows in memory, as bits. The left one is never transposed alone.
enum Layout { NONE_TRANSPOSED = 0, RIGHT_TRANSPOSED = 1, BOTH_TRANSPOSED = 3 };

// A matmul with few outputs is split into slices of its depth, and `add_slices` finishes it. Each slice then has rows
// of its own in `epilogue.out` and in `left_sums`.
struct MatmulTask {
    Epilogue epilogue;
    Matrix left, right;
    // Null, or `[slices, rows]`: Σ left(m, k), which is a bias's gradient. Only with BOTH_TRANSPOSED.
    float* left_sums;
    int depth, slice_depth;
    Layout layout;
    int padding;
};

template <bool TRANSPOSED> struct OperandTile : SharedTile<TRANSPOSED ? DEPTH : TILE, TRANSPOSED ? TILE : DEPTH> {
    DEVICE void fetch_operand(const Matrix& matrix, int index, int depth, int gap) {
        this->template fetch<THREADS>(matrix, TRANSPOSED ? TileOrigin{depth, index, 0, gap} : TileOrigin{index, depth, gap, 0});
    }
};

template <int LAYOUT> struct Stage {
    OperandTile<LAYOUT == BOTH_TRANSPOSED> left;
    OperandTile<LAYOUT != NONE_TRANSPOSED> right;
};

// The sums pass through it, after which each thread has packs of consecutive columns.
struct OutputTile {
    float elements[TILE][TILE];

    // The XORs avoid bank conflicts, in writing fragments and in reading packs.
    DEVICE float* locate(u32 row, u32 column) { return &elements[row][column ^ row % 4 * 8 ^ column / 32 % 2 * 4]; }

    DEVICE Pack<> read_pack(int row, int column) {
        Pack<4> low = load_vector<4>(locate(row, column)), high = load_vector<4>(locate(row, column + 4));
        return {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
    }
};

union Shared {
    Stage<NONE_TRANSPOSED> stages[STAGES];
    Stage<BOTH_TRANSPOSED> transposed_stages[STAGES];
    OutputTile output;
};
DECLARE_SHARED(matmul, Shared);

// With SwiGLU, the two halves of a tile are gates and the values that they multiply.
constexpr bool IS_PAIRED = FUSION == ACTIVATE && IS_GATED;
constexpr int OUTPUT_COLUMNS = IS_PAIRED ? TILE / 2 : TILE;

struct BlockCoord {
    int row, column, slice;

    DEVICE BlockCoord(const Epilogue& epilogue, u32 block) {
        u32 row_tiles = div_ceil(epilogue.rows, TILE), column_tiles = div_ceil(epilogue.columns, OUTPUT_COLUMNS);
        slice = block / (row_tiles * column_tiles);
        u32 tile = block % (row_tiles * column_tiles);
        u32 first_row_tile = tile / (TILE_GROUP * column_tiles) * TILE_GROUP;
        u32 group_size = min(TILE_GROUP, int(row_tiles - first_row_tile)), in_group = tile - first_row_tile * column_tiles;
        row = (first_row_tile + in_group % group_size) * TILE;
        column = in_group / group_size * OUTPUT_COLUMNS;
    }
};

DEVICE int get_warp_row() { return get_warp() % WARPS_PER_COLUMN * M * FRAGMENT; }
DEVICE int get_warp_column() { return get_warp() / WARPS_PER_COLUMN * N * FRAGMENT; }

template <int LAYOUT> DEVICE void compute_sums(AccumulatorFragment (&sums)[M][N], const MatmulTask& task, BlockCoord block) {
    auto& stages = get_shared<Stage<LAYOUT>[STAGES]>();
    int first_depth = block.slice * task.slice_depth, step_count = div_ceil(min(task.slice_depth, task.depth - first_depth), DEPTH);
    bool has_left_sums = LAYOUT == BOTH_TRANSPOSED && task.left_sums && block.column + get_warp_column() == 0;
    Pack<4> left_sums[M] = {};

    auto fetch = [&](int step, int stage) {
        stages[stage].left.fetch_operand(task.left, block.row, first_depth + step * DEPTH, 0);
        stages[stage].right.fetch_operand(task.right, block.column, first_depth + step * DEPTH, IS_PAIRED ? task.epilogue.columns - TILE / 2 : 0);
    };
    run_pipeline<STAGES>(step_count, fetch, [] {}, [&](int, int stage) {
        auto load_left = [&](int m, int depth) {
            return LeftFragment::load<LAYOUT == BOTH_TRANSPOSED>(stages[stage].left, get_warp_row() + m * FRAGMENT, depth);
        };
        if (has_left_sums)
            UNROLL for (int depth = 0; depth < DEPTH; depth += MMA_DEPTH) UNROLL for (int m = 0; m < M; m++)
                load_left(m, depth).add_row_sums(left_sums[m]);
        run_mma<DEPTH, LAYOUT != NONE_TRANSPOSED>(sums, load_left, stages[stage].right, get_warp_column());
    });

    if (!has_left_sums || get_lane() % 4 != 0) return;
    UNROLL for (int m = 0; m < M; m++) UNROLL for (int i = 0; i < 4; i += 2) {
        int row = block.row + get_warp_row() + m * FRAGMENT + AccumulatorFragment::get_row(i);
        if (row < task.epilogue.rows) task.left_sums[i64(block.slice) * task.epilogue.rows + row] = left_sums[m][i];
    }
}

template <class T, int KIND> DEVICE void write_output(Epilogue epilogue, BlockCoord block) {
    constexpr int PACKS_PER_ROW = OUTPUT_COLUMNS / PACK, ROW_STEP = THREADS / PACKS_PER_ROW;
    // The packs whose inputs are loaded together.
    constexpr int PACKS_IN_FLIGHT = ALIGNED ? (TILE / ROW_STEP < 4 ? TILE / ROW_STEP : 4) : 1;
    OutputTile& tile = get_shared<OutputTile>();
    int first_row = block.slice * epilogue.rows + block.row;
    epilogue.rows *= block.slice + 1;
    int tile_column = threadIdx.x % PACKS_PER_ROW * PACK, column = block.column + tile_column;
    Preactivation biases = KIND == ACTIVATE_BACKWARD ? Preactivation{} : epilogue.load_bias(column);

    ROLLED for (int first = threadIdx.x / PACKS_PER_ROW; first < TILE; first += PACKS_IN_FLIGHT * ROW_STEP) {
        Preactivation inputs[PACKS_IN_FLIGHT];
        UNROLL for (int i = 0; i < PACKS_IN_FLIGHT; i++) inputs[i] = epilogue.load_input<T, KIND>(first_row + first + i * ROW_STEP, column);
        UNROLL for (int i = 0; i < PACKS_IN_FLIGHT; i++) {
            int row = first + i * ROW_STEP;
            Preactivation sums = {tile.read_pack(row, tile_column), IS_PAIRED ? tile.read_pack(row, tile_column + TILE / 2) : Pack<>{}};
            epilogue.finish<T, KIND>(first_row + row, column, sums, biases, inputs[i]);
        }
    }
}

// The epilogue would otherwise wait for DRAM.
DEVICE void prefetch_preactivation(const Epilogue& epilogue, BlockCoord block) {
    int row = block.row + threadIdx.x / 2, column = block.column + threadIdx.x % 2 * (TILE / 2);
    if (epilogue.count_elements(row, column) <= 0) return;
    prefetch_to_l2(epilogue.locate_preactivation<Element>(row, column));
    if constexpr (IS_GATED) prefetch_to_l2(epilogue.locate_preactivation<Element>(row, column + epilogue.columns));
}

// With ACTIVATE_BACKWARD, the batch may also have tasks with no `preactivation`: the weights' gradients.
KERNEL(THREADS) matmul(BATCH(MatmulTask)) {
    Assignment<MatmulTask> assignment = batch.get_assignment();
    const MatmulTask& task = assignment.task;
    BlockCoord block(task.epilogue, assignment.block);
    bool is_fused = FUSION == ACTIVATE || (FUSION == ACTIVATE_BACKWARD && task.epilogue.preactivation);
    if (FUSION == ACTIVATE_BACKWARD && is_fused) prefetch_preactivation(task.epilogue, block);

    AccumulatorFragment sums[M][N] = {};
    if (task.layout == NONE_TRANSPOSED) compute_sums<NONE_TRANSPOSED>(sums, task, block);
    else if (FUSION == ACTIVATE || task.layout == RIGHT_TRANSPOSED) compute_sums<RIGHT_TRANSPOSED>(sums, task, block);
    else compute_sums<BOTH_TRANSPOSED>(sums, task, block);

    __syncthreads();
    UNROLL for (int m = 0; m < M; m++) UNROLL for (int n = 0; n < N; n++) UNROLL for (int i = 0; i < 8; i += 2) {
        int row = get_warp_row() + m * FRAGMENT + AccumulatorFragment::get_row(i);
        int column = get_warp_column() + n * FRAGMENT + AccumulatorFragment::get_column(i);
        store_vector(get_shared<OutputTile>().locate(row, column), Pack<2>{sums[m][n][i], sums[m][n][i + 1]});
    }
    __syncthreads();

    if (is_fused) write_output<Element, FUSION>(task.epilogue, block);
    else if (task.epilogue.out.is_bf16()) write_output<bf16, NO_FUSION>(task.epilogue, block);
    else write_output<float, NO_FUSION>(task.epilogue, block);
}
