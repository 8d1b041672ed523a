// Tiles in shared memory, and the pipeline that fills them.
#pragma once
#include "matrix.cuh"

// The elements of one asynchronous copy: 16 bytes.
constexpr int COPY_WIDTH = 16 / sizeof(Element);

#if __CUDA_ARCH__ < 800
DEVICE void start_copy(void* to, const void* from, int byte_count) {
    if (byte_count == 16) *(Vector<u32, 4>*)to = *(const Vector<u32, 4>*)from;
    else store_vector((Element*)to, load_unaligned<COPY_WIDTH>((const Element*)from, byte_count / int(sizeof(Element))));
}
DEVICE void commit_copies() {}
template <int PENDING> DEVICE void await_copies() {}
#endif

// Where a tile starts in its matrix. The second half of its rows, or of its columns, may come from further on.
struct TileOrigin {
    int row, column;
    int row_gap = 0, column_gap = 0;
};

// Both layouts put the same 16 bytes of eight consecutive rows in different banks. The swizzled one needs no
// padding: it has strips of 64 columns, in which the 16-byte units of a row are permuted by XOR with `row % 8`.
template <int ROWS, int COLUMNS> struct alignas(16) SharedTile {
    static constexpr bool IS_SWIZZLED = BF16_ELEMENTS && COLUMNS % 64 == 0;
    static constexpr int STRIDE = IS_SWIZZLED ? COLUMNS : COLUMNS + COPY_WIDTH;

    Element elements[ROWS * STRIDE];

    DEVICE static u32 get_index(u32 row, u32 column) {
        return IS_SWIZZLED ? (column / 64 * ROWS + row) * 64 + (column % 64 ^ row % 8 * 8) : row * STRIDE + column;
    }

    DEVICE Element& at(int row, int column) { return elements[get_index(row, column)]; }
    DEVICE const Element& at(int row, int column) const { return elements[get_index(row, column)]; }

    // A matmul reduces over `depth`, for each `index` of this operand. An index is a row, unless TRANSPOSED.
    template <bool TRANSPOSED> DEVICE const Element& at_depth(int index, int depth) const {
        return TRANSPOSED ? at(depth, index) : at(index, depth);
    }

    // Starts to copy a part of `matrix`, with zeros for what is outside it. Other types convert through registers.
    template <int THREADS> DEVICE void fetch(const Matrix& matrix, TileOrigin origin) {
        constexpr int COPIES_PER_ROW = COLUMNS / COPY_WIDTH, ROW_STEP = THREADS / COPIES_PER_ROW;
        bool is_plain = ALIGNED || (matrix.is_aligned && matrix.storage == (BF16_ELEMENTS ? BF16 : F32));
        bool is_interior = origin.row + origin.row_gap + ROWS <= matrix.rows && origin.column + origin.column_gap + COLUMNS <= matrix.columns;
        auto get_source_row = [&](int row) { return origin.row + row + (row >= ROWS / 2 ? origin.row_gap : 0); };
        auto get_source_column = [&](int column) { return origin.column + column + (column >= COLUMNS / 2 ? origin.column_gap : 0); };
        auto locate_source = [&](int row, int column) {
            return (const Element*)matrix.data + matrix.get_offset(get_source_row(row), get_source_column(column));
        };

        // Each thread keeps its column, and the swizzle repeats every eight rows, so the addresses differ by constants.
        constexpr bool IS_REGULAR = THREADS % COPIES_PER_ROW == 0 && ROWS % ROW_STEP == 0 && ROW_STEP % 8 == 0;
        if (IS_REGULAR && is_plain && is_interior) {
            int first_row = threadIdx.x / COPIES_PER_ROW, column = threadIdx.x % COPIES_PER_ROW * COPY_WIDTH;
            const Element* source = locate_source(first_row, column);
            UNROLL for (int row = 0; row < ROWS; row += ROW_STEP) {
                u32 offset = (row + (row >= ROWS / 2 ? origin.row_gap : 0)) * matrix.row_stride;
                start_copy(&at(first_row, column) + get_index(row, 0), source + offset, 16);
            }
            return;
        }
        ROLLED for (u32 copy = threadIdx.x; copy < ROWS * COPIES_PER_ROW; copy += THREADS) {
            int row = copy / COPIES_PER_ROW, column = copy % COPIES_PER_ROW * COPY_WIDTH;
            int count = get_source_row(row) < matrix.rows ? max(0, min(matrix.columns - get_source_column(column), COPY_WIDTH)) : 0;
            if (is_plain) start_copy(&at(row, column), locate_source(row, column), count * sizeof(Element));
            else store_vector(&at(row, column), matrix.load<COPY_WIDTH>(get_source_row(row), get_source_column(column)));
        }
    }
};

// Waits until the whole block's copies have arrived, except for each thread's last PENDING groups.
template <int PENDING> DEVICE void await_tiles() {
    await_copies<PENDING>();
    __syncthreads();
}

// Runs `step_count` steps over STAGES buffers. `fetch(step, stage)` starts a step's copies, and `prepare()` runs while the
// first ones are in flight. `compute(step, stage)` uses a step's tiles.
template <int STAGES, class Fetch, class Prepare, class Compute>
DEVICE void run_pipeline(int step_count, Fetch fetch, Prepare prepare, Compute compute) {
    auto fetch_group = [&](int step, int stage) {
        if (step < step_count) fetch(step, stage);
        commit_copies();
    };
    ROLLED for (int step = 0; step < STAGES - 1; step++) fetch_group(step, step);
    prepare();
    ROLLED for (int step = 0, stage = 0; step < step_count; step++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
        if constexpr (STAGES == 1) {
            __syncthreads();
            fetch_group(step, 0);
            await_tiles<0>();
        } else {
            await_tiles<STAGES - 2>();
            fetch_group(step + STAGES - 1, (stage == 0 ? STAGES : stage) - 1);
        }
        compute(step, stage);
    }
}
