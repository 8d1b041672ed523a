// out[row] = epilogue(x[row] · weightsᵀ) for very few rows, where the time is that of reading the weights.
//
// A block reads one panel, which is contiguous, 16 bytes a thread. Each thread loads its first PRELOADED steps into
// registers while earlier kernels still run. The host defines STORAGE, THREADS, PRELOADED, FUSION and ACTIVATION.

// A large head needs many blocks in flight to saturate memory.
#define MIN_BLOCKS (PRELOADED <= 6 && STORAGE != 3 && THREADS < 512 ? 768 / THREADS : 1)
#include "epilogue.cuh"
#include "matrix.cuh"

// The outputs in 16 bytes, and so the threads that share a step of the panel.
constexpr int OUTPUTS = STORAGE == F16 || STORAGE == BF16 ? 8 : 4, THREADS_PER_STEP = PANEL / OUTPUTS;
constexpr int STEP_STRIDE = THREADS / THREADS_PER_STEP;

using Bits = Vector<u32, 4>;

// One thread's view of a panel. A step is one input, or in int8 four.
struct Panel {
    const Matrix& weights;
    const Bits* steps;
    int step_count;

    DEVICE Panel(const Matrix& weights, int column) : weights(weights) {
        step_count = STORAGE == INT8 ? div_ceil(weights.rows, GROUP) * PANEL : weights.rows;
        if constexpr (STORAGE == INT8) steps = (const Bits*)(weights.get_scales(column) + PANEL);
        else steps = (const Bits*)(weights.data + i64(weights.get_offset(0, column)) * (16 / OUTPUTS));
    }

    DEVICE Bits load_step(int step) const { return step < step_count ? steps[step * THREADS_PER_STEP] : Bits{}; }

    // In int8, `sums` lacks the outputs' scales, and `center_sum` is what every output adds.
    DEVICE void accumulate(Pack<OUTPUTS>& sums, float& center_sum, const float* x, int step, const Bits& bits) const {
        if constexpr (STORAGE == INT8) {
            UNROLL for (int byte = 0; byte < 4; byte++) {
                int input = step / PANEL * GROUP + byte * PANEL + step % PANEL;
                bool is_valid = input < weights.rows;
                float value = is_valid ? x[input] : 0, scaled = value * (is_valid ? weights.get_spreads()[input] : 0);
                center_sum = fmaf(value, is_valid ? weights.get_centers()[input] : 0, center_sum);
                UNROLL for (int i = 0; i < OUTPUTS; i++) sums[i] = fmaf(scaled, (signed char)(bits.at[i] >> 8 * byte), sums[i]);
            }
        } else {
            float value = step < step_count ? x[step] : 0;
            Pack<OUTPUTS> step_weights;
            if constexpr (STORAGE == F32) step_weights = load_vector<OUTPUTS>((const float*)&bits);
            if constexpr (STORAGE == BF16) step_weights = load_vector<OUTPUTS>((const bf16*)&bits);
            if constexpr (STORAGE == F16) step_weights = load_vector<OUTPUTS>((const f16*)&bits);
            UNROLL for (int i = 0; i < OUTPUTS; i++) sums[i] = fmaf(value, step_weights[i], sums[i]);
        }
    }
};

// The rows of one panel have consecutive blocks, so that all but the first find it in L2.
KERNEL(THREADS) decode_matmul(Epilogue epilogue, const float* x, Matrix weights) {
    __shared__ Vector<float, PANEL> warp_sums[THREADS / WARP];
    int row = blockIdx.x % epilogue.rows, first_column = blockIdx.x / epilogue.rows * PANEL;
    int panel_column = threadIdx.x % THREADS_PER_STEP * OUTPUTS, first_step = threadIdx.x / THREADS_PER_STEP;
    x += i64(row) * weights.rows;

    allow_next_kernel();
    Panel panel(weights, first_column + panel_column);
    Bits preloaded[PRELOADED];
    UNROLL for (int i = 0; i < PRELOADED; i++) preloaded[i] = panel.load_step(first_step + i * STEP_STRIDE);
    Pack<OUTPUTS> scales = STORAGE == INT8 ? load_vector<OUTPUTS>(weights.get_scales(first_column + panel_column)) : Pack<OUTPUTS>{};
    int output_column = first_column + threadIdx.x * PACK;
    Preactivation biases = threadIdx.x < PANEL / PACK ? epilogue.load_bias(output_column) : Preactivation{};
    await_previous_kernel();

    Pack<OUTPUTS> sums = {};
    float center_sum = 0;
    UNROLL for (int i = 0; i < PRELOADED; i++) panel.accumulate(sums, center_sum, x, first_step + i * STEP_STRIDE, preloaded[i]);
    ROLLED for (int step = first_step + PRELOADED * STEP_STRIDE; step < panel.step_count; step += STEP_STRIDE)
        panel.accumulate(sums, center_sum, x, step, panel.load_step(step));
    if constexpr (STORAGE == INT8) UNROLL for (int i = 0; i < OUTPUTS; i++) sums[i] = fmaf(sums[i], scales[i], center_sum);

    UNROLL for (int distance = THREADS_PER_STEP; distance < WARP; distance *= 2) UNROLL for (int i = 0; i < OUTPUTS; i++)
        sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
    if (get_lane() < THREADS_PER_STEP) store_vector(&warp_sums[get_warp()].at[panel_column], sums);
    __syncthreads();
    if (threadIdx.x >= PANEL / PACK) return;
    Pack<> total = {};
    UNROLL for (int warp = 0; warp < THREADS / WARP; warp++) {
        Pack<> part = load_vector<PACK>(&warp_sums[warp].at[threadIdx.x * PACK]);
        UNROLL for (int i = 0; i < PACK; i++) total[i] += part[i];
    }
    epilogue.finish<float, FUSION>(row, output_column, {total}, biases, {});
}
