// LayerNorm and RMSNorm, forward and backward, fused with the residual sum before them or the rotation after them.
//
// A row stays in the registers of THREADS_PER_ROW threads, PACKS packs each. The host defines both, BF16_ELEMENTS, ALIGNED
// and ROPE, which needs a head to fill one pack of each of its threads.
#include "dropout.cuh"
#include "rope.cuh"

constexpr int THREADS = THREADS_PER_ROW > BLOCK ? THREADS_PER_ROW : BLOCK;
constexpr int ROWS_PER_BLOCK = THREADS / THREADS_PER_ROW, PADDED_WIDTH = THREADS_PER_ROW * PACKS * PACK;

struct Norm {
    // The output, or in the backward pass its gradient, which is replaced by the input's.
    Rows rows;
    // The input of the forward pass, laid out as `rows`. It may be the same buffer.
    TaggedPointer x;
    const float *weight, *bias;
    // [rows, width]: each row with a mean of 0 and a variance of 1; and [rows]: what it was multiplied by for that.
    TaggedPointer normalized;
    float* scales;
    // [gridDim.x, width]: each block's part of the gradients. The bias's may be null.
    float *d_weight_slices, *d_bias_slices;
    float epsilon;
    int is_centered;
};

// One for each blockIdx.y: queries and keys are normalized in one launch.
struct Norms {
    Norm at[2];
};

// Nothing is added if `stream` is null. If `is_new`, its old contents count as 0.
struct Residual {
    float* stream;
    Dropout dropout;
    i64 is_new;
};

// A thread's packs of one row. Threads past the last row have none, but still take part in the reductions.
struct Row {
    int index, width;
    // In the strided rows, and in a contiguous buffer.
    i64 offset, contiguous_offset;

    DEVICE Row(const Rows& rows, int first_row) {
        int row = first_row + threadIdx.x / THREADS_PER_ROW;
        index = min(row, rows.count - 1);
        width = row < rows.count ? rows.width : 0;
        offset = rows.get_offset(index);
        contiguous_offset = i64(index) * rows.width;
    }

    DEVICE static int get_column(int pack) { return (pack * THREADS_PER_ROW + threadIdx.x % THREADS_PER_ROW) * PACK; }

    // Calls `visit(pack, column, count)`. `count` may be 0 or less.
    template <class Visit> DEVICE void visit_packs(Visit visit) const {
        UNROLL for (int pack = 0; pack < PACKS; pack++) visit(pack, get_column(pack), width - get_column(pack));
    }

    DEVICE Pack<> load_stream(const Residual& residual, int column, int count) const {
        return load(residual.stream + contiguous_offset + column, residual.stream && !residual.is_new ? count : 0);
    }

    DEVICE Pack<> add_to_stream(const Residual& residual, Pack<> x, const Pack<>& stream, int column, int count) const {
        UNROLL for (int i = 0; i < PACK; i++) x[i] += stream[i];
        if (residual.stream) store(residual.stream + contiguous_offset + column, count, x);
        return x;
    }

    DEVICE Rotation load_rotation(const Rope& rope, const Rows& heads) const {
        return ROPE ? Rotation::load(rope, heads, index, get_column(0) % (PADDED_WIDTH / 2), PACK) : Rotation{};
    }

    // `direction` is 1, or -1 in the backward pass.
    DEVICE static Pack<> rotate(const Rotation& rotation, const Pack<>& x, float direction) {
        Pack<> partner = {};
        if constexpr (ROPE) UNROLL for (int i = 0; i < PACK; i++) partner[i] = __shfl_xor_sync(ALL_LANES, x[i], THREADS_PER_ROW / 2);
        return ROPE ? rotation.apply(x, partner, get_column(0) < PADDED_WIDTH / 2 ? -direction : direction) : x;
    }
};

// `stream += dropout(x)` and `out = rope(norm(stream))`.
KERNEL(THREADS) normalize(const __grid_constant__ Norms norms, Residual residual, Rope rope) {
    const Norm& norm = norms.at[blockIdx.y];
    Row row(norm.rows, blockIdx.x * ROWS_PER_BLOCK);
    Pack<> values[PACKS], streams[PACKS], weights[PACKS], biases[PACKS];
    auto load_weights = [&](int pack, int column, int count) {
        weights[pack] = load(norm.weight + column, count);
        biases[pack] = load(norm.bias + column, norm.bias ? count : 0);
    };
    // With one pack, latency matters more than registers.
    if constexpr (PACKS == 1) row.visit_packs(load_weights);
    Rotation rotation = row.load_rotation(rope, norm.rows);

    row.visit_packs([&](int pack, int column, int count) {
        values[pack] = load(norm.x.as() + row.offset + column, count);
        streams[pack] = row.load_stream(residual, column, count);
    });
    RowMask mask(residual.dropout, row.index, norm.rows.width);
    float sum = 0, square_sum = 0;
    row.visit_packs([&](int pack, int column, int count) {
        values[pack] = row.add_to_stream(residual, mask.apply(values[pack], column), streams[pack], column, count);
        UNROLL for (int i = 0; i < PACK; i++) sum += values[pack][i];
    });
    float mean = norm.is_centered ? reduce_sum<THREADS_PER_ROW>(sum) / norm.rows.width : 0;
    row.visit_packs([&](int pack, int, int count) {
        UNROLL for (int i = 0; i < PACK; i++) {
            values[pack][i] = (ALIGNED ? 0 : i) < count ? values[pack][i] - mean : 0;
            square_sum = fmaf(values[pack][i], values[pack][i], square_sum);
        }
    });
    float scale = rsqrtf(reduce_sum<THREADS_PER_ROW>(square_sum) / norm.rows.width + norm.epsilon);
    row.visit_packs([&](int pack, int column, int count) {
        if constexpr (PACKS > 1) load_weights(pack, column, count);
        Pack<> out;
        UNROLL for (int i = 0; i < PACK; i++) {
            values[pack][i] *= scale;
            out[i] = fmaf(values[pack][i], weights[pack][i], biases[pack][i]);
        }
        store(norm.normalized.as() + row.contiguous_offset + column, count, values[pack]);
        store(norm.rows.data.as() + row.offset + column, count, Row::rotate(rotation, out, 1));
        if (column == 0 && count > 0) norm.scales[row.index] = scale;
    });
}

// Sums of columns over the rows that a thread has processed. A block with one row at a time adds to its slice directly.
struct alignas(16) ColumnSums {
    float at[2][ROWS_PER_BLOCK][ROWS_PER_BLOCK > 1 ? PADDED_WIDTH : PACK];
};
DECLARE_SHARED(normalize_backward, ColumnSums);

// With `g = d · weight`, the input's gradient is `scale · (g - mean(g) - normalized · mean(g · normalized))`. RMSNorm has
// no `mean(g)`. It is added to the stream's gradient, and `d` becomes that sum after dropout.
KERNEL(THREADS) normalize_backward(const __grid_constant__ Norms norms, Residual residual, Rope rope) {
    const Norm& norm = norms.at[blockIdx.y];
    int width = norm.rows.width, slice_count = norm.d_bias_slices ? 2 : 1;
    ColumnSums& column_sums = get_shared<ColumnSums>();
    auto locate_slice = [&](int which) { return (which ? norm.d_bias_slices : norm.d_weight_slices) + i64(blockIdx.x) * width; };
    auto locate_sums = [&](int which) { return ROWS_PER_BLOCK > 1 ? column_sums.at[which][threadIdx.x / THREADS_PER_ROW] : locate_slice(which); };
    auto add_to_sums = [&](int which, int column, int count, Pack<> x) {
        Pack<> sums = load(locate_sums(which) + column, count);
        UNROLL for (int i = 0; i < PACK; i++) sums[i] += x[i];
        store(locate_sums(which) + column, count, sums);
    };
    ROLLED for (int which = 0; which < slice_count; which++) UNROLL for (int pack = 0; pack < PACKS; pack++)
        store(locate_sums(which) + Row::get_column(pack), width - Row::get_column(pack), Pack<>{});

    ROLLED for (int first_row = blockIdx.x * ROWS_PER_BLOCK; first_row < norm.rows.count; first_row += gridDim.x * ROWS_PER_BLOCK) {
        Row row(norm.rows, first_row);
        Pack<> g[PACKS], normalized[PACKS], streams[PACKS];
        // The widest rows have no registers to load the stream early.
        constexpr bool IS_STREAM_PRELOADED = THREADS == BLOCK;
        row.visit_packs([&](int pack, int column, int count) {
            g[pack] = load(norm.rows.data.as() + row.offset + column, count);
            normalized[pack] = load(norm.normalized.as() + row.contiguous_offset + column, count);
            if constexpr (IS_STREAM_PRELOADED) streams[pack] = row.load_stream(residual, column, count);
        });
        float scale = norm.scales[row.index], sum = 0, projection = 0;
        Rotation rotation = row.load_rotation(rope, norm.rows);
        RowMask mask(residual.dropout, row.index, width);
        row.visit_packs([&](int pack, int column, int count) {
            Pack<> d = Row::rotate(rotation, g[pack], -1), weight = load(norm.weight + column, count), d_weight;
            UNROLL for (int i = 0; i < PACK; i++) {
                d_weight[i] = d[i] * normalized[pack][i];
                g[pack][i] = d[i] * weight[i];
                sum += g[pack][i];
                projection = fmaf(g[pack][i], normalized[pack][i], projection);
            }
            add_to_sums(0, column, count, d_weight);
            if (norm.d_bias_slices) add_to_sums(1, column, count, d);
        });
        float mean = norm.is_centered ? reduce_sum<THREADS_PER_ROW>(sum) / width : 0;
        projection = reduce_sum<THREADS_PER_ROW>(projection) / width;
        row.visit_packs([&](int pack, int column, int count) {
            if constexpr (!IS_STREAM_PRELOADED) streams[pack] = row.load_stream(residual, column, count);
            Pack<> d_x;
            UNROLL for (int i = 0; i < PACK; i++) d_x[i] = (g[pack][i] - mean - normalized[pack][i] * projection) * scale;
            d_x = row.add_to_stream(residual, d_x, streams[pack], column, count);
            store(norm.rows.data.as() + row.offset + column, count, mask.apply(d_x, column));
        });
    }

    if constexpr (ROWS_PER_BLOCK > 1) {
        __syncthreads();
        ROLLED for (int which = 0; which < slice_count; which++) ROLLED for (int column = threadIdx.x; column < width; column += THREADS) {
            float sum = 0;
            _Pragma("unroll 16") for (int row = 0; row < ROWS_PER_BLOCK; row++) sum += column_sums.at[which][row][column];
            locate_slice(which)[column] = sum;
        }
    }
}
