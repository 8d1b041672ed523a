// Sums over many rows. Floats are never added atomically, since their order would change from run to run: each block
// writes the sum of one *slice*, and `add_slices` adds those in a fixed order.
#include "batch.cuh"
#include "epilogue.cuh"

struct AddSlicesTask {
    Epilogue epilogue;
    // [slice_count, rows, stride].
    const float* slices;
    int slice_count, stride;
    // A power of two, up to a warp.
    i64 threads_per_pack;
};

KERNEL(BLOCK) add_slices(BATCH(AddSlicesTask)) {
    auto [task, block, block_count] = batch.get_assignment();
    const Epilogue& epilogue = task.epilogue;
    int threads_per_pack = task.threads_per_pack;
    ThreadCoord at(epilogue.columns, block, threads_per_pack);
    int count = epilogue.count_elements(at.row, at.column);
    constexpr int SLICES_IN_FLIGHT = 4;
    Pack<> sums = {};
    ROLLED for (int first = threadIdx.x % threads_per_pack; first < task.slice_count; first += SLICES_IN_FLIGHT * threads_per_pack) {
        Pack<> parts[SLICES_IN_FLIGHT];
        UNROLL for (int j = 0; j < SLICES_IN_FLIGHT; j++) {
            int slice = first + j * threads_per_pack;
            parts[j] = load(task.slices + (i64(slice) * epilogue.rows + at.row) * task.stride + at.column, slice < task.slice_count ? count : 0);
        }
        UNROLL for (int j = 0; j < SLICES_IN_FLIGHT; j++) UNROLL for (int i = 0; i < PACK; i++) sums[i] += parts[j][i];
    }
    ROLLED for (int distance = 1; distance < threads_per_pack; distance *= 2) UNROLL for (int i = 0; i < PACK; i++)
        sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
    if (threadIdx.x % threads_per_pack != 0) return;
    if (epilogue.out.is_bf16()) epilogue.finish_pack<bf16>(at.row, at.column, sums);
    else epilogue.finish_pack<float>(at.row, at.column, sums);
}

// One sum for each block.
KERNEL(BLOCK) sum_squares(float* sums, const float* x, i64 len) {
    float sum = 0;
    _Pragma("unroll 4") for (i64 at = (i64(blockIdx.x) * BLOCK + threadIdx.x) * PACK; at < len; at += i64(gridDim.x) * BLOCK * PACK) {
        Pack<> value = load(x + at, len - at < PACK ? len - at : PACK);
        UNROLL for (int i = 0; i < PACK; i++) sum = fmaf(value[i], value[i], sum);
    }
    sum = reduce_sum<BLOCK>(sum);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
