// Softmax, cross-entropy and their gradient in one kernel. The host defines BF16_ELEMENTS, ALIGNED and THREADS_PER_ROW.
#include "common.cuh"

constexpr int THREADS = THREADS_PER_ROW > BLOCK ? THREADS_PER_ROW : BLOCK;
constexpr int COLUMN_STEP = THREADS_PER_ROW * PACK;
constexpr int PACKS_IN_FLIGHT = ALIGNED && THREADS_PER_ROW > WARP ? 4 : 1;

// If `is_training`, the logits become the gradient of `scale` times the sum of the losses.
KERNEL(THREADS) cross_entropy(float* losses, Rows logits, const u32* targets, float scale, int is_training) {
    int row = blockIdx.x * (THREADS / THREADS_PER_ROW) + threadIdx.x / THREADS_PER_ROW;
    int first_column = threadIdx.x % THREADS_PER_ROW * PACK, vocab = row < logits.count ? logits.width : 0;
    Element* row_logits = logits.data.as() + i64(row) * logits.stride;
    int target = vocab ? targets[row] : 0;
    // It is read before the reductions, since after them another thread may overwrite it.
    float target_logit = vocab ? to_float(row_logits[target]) : 0;

    // Calls `visit(pack, column)` for the packs of one iteration. Elements past the row's end are LOWEST.
    auto visit_packs = [&](int iteration, auto visit) {
        int first = first_column + iteration * PACKS_IN_FLIGHT * COLUMN_STEP;
        Pack<> packs[PACKS_IN_FLIGHT];
        UNROLL for (int j = 0; j < PACKS_IN_FLIGHT; j++) packs[j] = load(row_logits + first + j * COLUMN_STEP, vocab - first - j * COLUMN_STEP);
        UNROLL for (int j = 0; j < PACKS_IN_FLIGHT; j++) {
            int column = first + j * COLUMN_STEP;
            if (column >= vocab) break;
            if (column + PACK > vocab) UNROLL for (int i = 0; i < PACK; i++) if (column + i >= vocab) packs[j][i] = LOWEST;
            visit(packs[j], column);
        }
    };
    int iteration_count = div_ceil(vocab, PACKS_IN_FLIGHT * COLUMN_STEP);

    float thread_maximum = LOWEST, total = 0;
    ROLLED for (int iteration = 0; iteration < iteration_count; iteration++)
        visit_packs(iteration, [&](const Pack<>& x, int) {
            float previous = thread_maximum;
            UNROLL for (int i = 0; i < PACK; i++) thread_maximum = fmaxf(thread_maximum, x[i]);
            total *= fast_exp2((previous - thread_maximum) * LOG2_E);
            UNROLL for (int i = 0; i < PACK; i++) total += fast_exp2((x[i] - thread_maximum) * LOG2_E);
        });
    float maximum = reduce_max<THREADS_PER_ROW>(thread_maximum);
    total = reduce_sum<THREADS_PER_ROW>(total * fast_exp2((thread_maximum - maximum) * LOG2_E));
    if (vocab && first_column == 0) losses[row] = maximum - target_logit + logf(total);
    if (!is_training) return;

    __syncwarp();
    float factor = scale / total;
    // The end of the row is the most likely to be in the cache still.
    ROLLED for (int iteration = iteration_count - 1; iteration >= 0; iteration--)
        visit_packs(iteration, [&](Pack<> x, int column) {
            UNROLL for (int i = 0; i < PACK; i++) x[i] = fast_exp2((x[i] - maximum) * LOG2_E) * factor;
            if (u32(target - column) < PACK) UNROLL for (int i = 0; i < PACK; i++) if (column + i == target) x[i] -= scale;
            store(row_logits + column, vocab - column, x);
        });
}
