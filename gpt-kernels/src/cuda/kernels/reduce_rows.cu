// Sums of rows: the gradients of biases and of embeddings. The host defines BF16_ELEMENTS and ALIGNED.
#include "epilogue.cuh"

// `slices[slice_count, x.width]` gets the column sums of every slice_count-th row of `x`.
KERNEL(BLOCK) sum_columns(float* slices, int slice_count, Rows x) {
    ThreadCoord at(x.width);
    if (at.row >= slice_count) return;
    constexpr int ROWS_IN_FLIGHT = 8;
    Pack<> sums = {};
    ROLLED for (int first = at.row; first < x.count; first += ROWS_IN_FLIGHT * slice_count) {
        Pack<> values[ROWS_IN_FLIGHT];
        UNROLL for (int j = 0; j < ROWS_IN_FLIGHT; j++) {
            int row = first + j * slice_count;
            values[j] = load(x.data.as() + i64(row) * x.stride + at.column, row < x.count ? at.count : 0);
        }
        UNROLL for (int j = 0; j < ROWS_IN_FLIGHT; j++) UNROLL for (int i = 0; i < PACK; i++) sums[i] += values[j][i];
    }
    store_unaligned(slices + i64(at.row) * x.width + at.column, at.count, sums);
}

// Sets bit `row / segment_rows` of `segment_masks[ids[row]]`.
KERNEL(BLOCK) mark_segments(u32* segment_masks, const u32* ids, int row_count, int segment_rows) {
    int row = blockIdx.x * BLOCK + threadIdx.x;
    if (row < row_count) atomicOr(&segment_masks[ids[row]], 1u << row / segment_rows);
}

// The rows whose ids a warp compares at once, and the matching rows that it loads at once.
constexpr int SCAN_ROWS = 8 * WARP, ROWS_IN_FLIGHT = 4;

// Adds each row of `x` to the row of `table` that its id selects, or its position if `ids` is null. A warp has 256 columns
// of one row of the table, and adds the matching rows in order. It scans the segments that `segment_masks` marks or,
// if that is null, the segment blockIdx.z, each of which then has a table of its own.
KERNEL(BLOCK) scatter_rows(Epilogue table, Rows x, const u32* ids, BatchPositions positions, const u32* segment_masks, int segment_rows) {
    __shared__ int all_matches[BLOCK / WARP][SCAN_ROWS];
    int* matches = all_matches[get_warp()];
    int target = blockIdx.x * (BLOCK / WARP) + get_warp(), column = (blockIdx.y * WARP + get_lane()) * PACK;
    if (target >= table.rows) return;
    u32 segments = segment_masks ? segment_masks[target] : 1;
    if (!segments) return;

    Pack<> sums = {};
    for (; segments; segments &= segments - 1) {
        int begin = (blockIdx.z + __ffs(segments) - 1) * segment_rows, end = min(x.count, begin + segment_rows);
        ROLLED for (int first = begin; first < end; first += SCAN_ROWS) {
            int keys[SCAN_ROWS / WARP], match_count = 0;
            UNROLL for (int i = 0; i < SCAN_ROWS / WARP; i++) {
                int row = first + i * WARP + get_lane();
                keys[i] = row >= end ? -1 : ids ? int(ids[row]) : positions.get_position(row);
            }
            UNROLL for (int i = 0; i < SCAN_ROWS / WARP; i++) {
                u32 lanes = __ballot_sync(ALL_LANES, keys[i] == target);
                if (keys[i] == target) matches[match_count + __popc(lanes & ((1u << get_lane()) - 1))] = first + i * WARP + get_lane();
                match_count += __popc(lanes);
            }
            __syncwarp();
            ROLLED for (int index = 0; index < match_count; index += ROWS_IN_FLIGHT) {
                Pack<> values[ROWS_IN_FLIGHT];
                UNROLL for (int j = 0; j < ROWS_IN_FLIGHT; j++) {
                    i64 offset = i64(matches[min(index + j, match_count - 1)]) * x.stride + column;
                    values[j] = load(x.data.as() + offset, index + j < match_count ? x.width - column : 0);
                }
                UNROLL for (int j = 0; j < ROWS_IN_FLIGHT; j++) UNROLL for (int i = 0; i < PACK; i++) sums[i] += values[j][i];
            }
            __syncwarp();
        }
    }
    int first_row = blockIdx.z * table.rows;
    table.rows += first_row;
    table.finish_pack<float>(first_row + target, column, sums);
}
