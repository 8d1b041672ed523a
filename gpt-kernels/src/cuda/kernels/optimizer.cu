// AdamW, and what Muon does before and after its matmuls. Each task is one tensor.
#include "batch.cuh"

struct Update {
    const float* gradient;
    // Parts of the whole gradient's squared norm; and two elements: the step and the schedule's factor.
    const float *squares, *clock;
    int square_count;
    float clip, peak_learning_rate, weight_decay;

    DEVICE float get_learning_rate() const { return peak_learning_rate * clock[1]; }
    DEVICE float get_decay_factor() const { return 1 - get_learning_rate() * weight_decay; }

    DEVICE Pack<> load_clipped_gradient(i64 index, int count) const {
        Pack<> clipped = load(gradient + index, count);
        float sum = 0;
        ROLLED for (int part = 0; part < square_count; part++) sum += squares[part];
        float factor = fminf(clip / (sqrtf(sum) + 1e-6f), 1);
        UNROLL for (int i = 0; i < PACK; i++) clipped[i] *= factor;
        return clipped;
    }
};

// 1 - βⁿ, which computed directly in f32 would lose most of its digits in the first steps.
DEVICE float compute_bias_correction(float beta, float step) { return -expm1f(step * log1pf(beta - 1)); }

struct AdamWTask {
    Update update;
    // `moments` is the first moments and then the second.
    float *weights, *moments;
    i64 len;
    float beta1, beta2;
};

KERNEL(BLOCK) update_adamw(BATCH(AdamWTask)) {
    auto [task, block, block_count] = batch.get_assignment();
    i64 index = (i64(block) * BLOCK + threadIdx.x) * PACK;
    if (index >= task.len) return;
    int count = task.len - index;
    float *weights = task.weights + index, *means = task.moments + index, *squares = means + task.len;
    Pack<> weight = load(weights, count), mean = load(means, count), square = load(squares, count);
    Pack<> gradient = task.update.load_clipped_gradient(index, count);
    float step_size = task.update.get_learning_rate() / compute_bias_correction(task.beta1, task.update.clock[0]);
    float square_factor = 1 / compute_bias_correction(task.beta2, task.update.clock[0]), decay_factor = task.update.get_decay_factor();
    UNROLL for (int i = 0; i < PACK; i++) {
        mean[i] = task.beta1 * mean[i] + (1 - task.beta1) * gradient[i];
        square[i] = task.beta2 * square[i] + (1 - task.beta2) * gradient[i] * gradient[i];
        weight[i] = weight[i] * decay_factor - step_size * mean[i] * fast_reciprocal(sqrtf(square[i] * square_factor) + 1e-8f);
    }
    store(weights, count, weight);
    store(means, count, mean);
    store(squares, count, square);
}

struct MuonTask {
    Update update;
    // The matrix that is orthogonalized.
    Rows x;
    float *weights, *momentum;
    // Each block's part of the squared norm of `x`.
    float* block_squares;
    float beta, aspect_factor;
};

// `x` becomes the direction of Nesterov's momentum.
KERNEL(BLOCK) update_momentum(BATCH(MuonTask)) {
    auto [task, block, block_count] = batch.get_assignment();
    ThreadCoord at(task.x.width, block);
    int count = at.row < task.x.count ? at.count : 0;
    i64 index = i64(at.row) * task.x.width + at.column;
    Pack<> momentum = load(task.momentum + index, count), direction = task.update.load_clipped_gradient(index, count);
    float square_sum = 0;
    UNROLL for (int i = 0; i < PACK; i++) {
        momentum[i] = task.beta * momentum[i] + (1 - task.beta) * direction[i];
        direction[i] = task.beta * momentum[i] + (1 - task.beta) * direction[i];
        square_sum = fmaf(direction[i], direction[i], square_sum);
    }
    store(task.momentum + index, count, momentum);
    task.x.data.store(task.x.get_offset(at.row) + at.column, count, direction);
    square_sum = reduce_sum<BLOCK>(square_sum);
    if (threadIdx.x == 0) task.block_squares[block] = square_sum;
}

// `x /= |x|`.
KERNEL(BLOCK) normalize_direction(BATCH(MuonTask)) {
    auto [task, block, block_count] = batch.get_assignment();
    ThreadCoord at(task.x.width, block);
    int count = at.row < task.x.count ? at.count : 0;
    i64 index = task.x.get_offset(at.row) + at.column;
    float square_sum = 0;
    for (int part = threadIdx.x; part < block_count; part += BLOCK) square_sum += task.block_squares[part];
    Pack<> direction = task.x.data.load(index, count);
    float factor = 1 / (sqrtf(reduce_sum<BLOCK>(square_sum)) + 1e-7f);
    UNROLL for (int i = 0; i < PACK; i++) direction[i] *= factor;
    task.x.data.store(index, count, direction);
}

KERNEL(BLOCK) apply_direction(BATCH(MuonTask)) {
    auto [task, block, block_count] = batch.get_assignment();
    ThreadCoord at(task.x.width, block);
    if (at.row >= task.x.count) return;
    float* weights = task.weights + i64(at.row) * task.x.width + at.column;
    Pack<> weight = load(weights, at.count), direction = task.x.data.load(task.x.get_offset(at.row) + at.column, at.count);
    float step_size = task.update.get_learning_rate() * task.aspect_factor;
    UNROLL for (int i = 0; i < PACK; i++) weight[i] = weight[i] * task.update.get_decay_factor() - step_size * direction[i];
    store(weights, at.count, weight);
}
