// The KV cache, and attention for one new token of each sequence. The host defines STORAGE (F32 or F16),
// ALIGNED and HEAD_DIM.
#include "heads.cuh"

#if STORAGE == 2
using Cached = f16;
#else
using Cached = float;
#endif
static_assert(F16 == 2);

// Stores the keys and values of `a.qkv`.
KERNEL(BLOCK) fill_cache(Attention a) {
    ThreadCoord at(HEAD_DIM);
    int row = at.row / (2 * a.kv_heads), head = a.query_heads + at.row % (2 * a.kv_heads);
    if (row >= a.rows) return;
    auto to = (Cached*)a.locate_cached(a.cache.slots[row / a.positions.length], head, a.positions.get_position(row));
    store(to + at.column, at.count, load(a.qkv.as() + a.get_offset(a.count_heads(), 0, row, head) + at.column, at.count));
}

// Copies the first `a.rows` positions of the first slot to the second.
KERNEL(BLOCK) copy_cache(Attention a) {
    ThreadCoord at(a.rows * HEAD_DIM);
    if (at.row >= 2 * a.kv_heads) return;
    auto locate = [&](int i) { return (Cached*)a.locate_cached(a.cache.slots[i], a.query_heads + at.row, 0) + at.column; };
    store(locate(1), at.count, load(locate(0), at.count));
}

constexpr int THREADS = 512, THREADS_PER_KEY = 8, KEYS_PER_STEP = THREADS / THREADS_PER_KEY, CHUNK = THREADS_PER_KEY * PACK;
// The steps whose keys and values are loaded together.
constexpr int STEPS_IN_FLIGHT = CHUNKS == 1 && ALIGNED ? 4 : 1;

// A block has one chunk of one query head. Each THREADS_PER_KEY threads take every KEYS_PER_STEP-th key, with a running
// softmax of their own. The new key and value are read from `qkv`, since another block may not have stored them yet.
KERNEL(THREADS) decode_attention(Attention a) {
    __shared__ Vector<float, CHUNK> partial_outputs[KEYS_PER_STEP];
    int sequence = blockIdx.x / a.query_heads, head = blockIdx.x % a.query_heads;
    int key_head = a.get_key_head(head), value_head = key_head + a.kv_heads;
    int key_index = threadIdx.x / THREADS_PER_KEY, chunk_column = threadIdx.x % THREADS_PER_KEY * PACK;
    int own_column = blockIdx.y * CHUNK + chunk_column, own_count = HEAD_DIM - own_column;
    int slot = a.cache.slots[sequence], cached_count = a.count_cached(sequence);
    auto locate = [&](int head, int position) { return (Cached*)a.locate_cached(slot, head, position); };

    auto load_new = [&](int head, int column) {
        return load(a.qkv.as() + a.get_offset(a.count_heads(), sequence, 0, head) + column, HEAD_DIM - column);
    };
    auto round = [](Pack<> x) {
        Vector<Cached, PACK> rounded;
        UNROLL for (int i = 0; i < PACK; i++) assign(rounded.at[i], x[i]), x[i] = to_float(rounded.at[i]);
        return x;
    };
    // `load_key(column)` gives a pack of the key.
    auto compute_dot = [&](auto load_key) {
        float dot = 0;
        ROLLED for (int chunk = 0; chunk < CHUNKS; chunk++) {
            Pack<> query = load_new(head, chunk * CHUNK + chunk_column), key = load_key(chunk * CHUNK + chunk_column);
            UNROLL for (int i = 0; i < PACK; i++) dot = fmaf(query[i], key[i], dot);
        }
        return dot;
    };

    float scale = a.get_scale(), maximum = LOWEST, total = 0;
    Pack<> out = {};
    auto add_key = [&](float dot, const Pack<>& value, bool is_valid) {
        float score = reduce_sum<THREADS_PER_KEY>(dot), previous = maximum;
        if (is_valid) maximum = fmaxf(maximum, score);
        float correction = fast_exp2((previous - maximum) * scale), weight = is_valid ? fast_exp2((score - maximum) * scale) : 0;
        total = total * correction + weight;
        UNROLL for (int i = 0; i < PACK; i++) out[i] = out[i] * correction + weight * value[i];
    };
    Pack<> new_key = load_new(key_head, own_column), new_value = load_new(value_head, own_column);
    float new_dot = compute_dot([&](int column) { return round(load_new(key_head, column)); });
    ROLLED for (int first = 0; first < cached_count; first += STEPS_IN_FLIGHT * KEYS_PER_STEP) {
        Pack<> values[STEPS_IN_FLIGHT];
        float dots[STEPS_IN_FLIGHT];
        UNROLL for (int step = 0; step < STEPS_IN_FLIGHT; step++) {
            int position = first + step * KEYS_PER_STEP + key_index, width = position < cached_count ? HEAD_DIM : 0;
            values[step] = load(locate(value_head, position) + own_column, width - own_column);
            dots[step] = compute_dot([&](int column) { return load(locate(key_head, position) + column, width - column); });
        }
        UNROLL for (int step = 0; step < STEPS_IN_FLIGHT; step++)
            add_key(dots[step], values[step], first + step * KEYS_PER_STEP + key_index < cached_count);
    }
    add_key(new_dot, round(new_value), key_index == 0);
    if (key_index == 0 && head % (a.query_heads / a.kv_heads) == 0) {
        store(locate(key_head, cached_count) + own_column, own_count, new_key);
        store(locate(value_head, cached_count) + own_column, own_count, new_value);
    }

    float block_maximum = reduce_max<THREADS>(maximum), correction = fast_exp2((maximum - block_maximum) * scale);
    UNROLL for (int i = 0; i < PACK; i++) out[i] *= correction;
    store_vector(&partial_outputs[key_index].at[chunk_column], out);
    // Its barriers also order `partial_outputs`.
    total = reduce_sum<THREADS>(total * correction) / THREADS_PER_KEY;

    // Now THREADS_PER_KEY threads share one column.
    static_assert(KEYS_PER_STEP == CHUNK);
    float sum = 0;
    UNROLL for (int first = 0; first < KEYS_PER_STEP; first += THREADS_PER_KEY) sum += partial_outputs[first + threadIdx.x % THREADS_PER_KEY].at[key_index];
    sum = reduce_sum<THREADS_PER_KEY>(sum);
    int column = blockIdx.y * CHUNK + key_index;
    if (chunk_column == 0 && column < HEAD_DIM) assign(a.out.as()[a.get_offset(a.query_heads, sequence, 0, head) + column], sum / total);
    if (threadIdx.x == 0 && blockIdx.y == 0) *a.locate_logsumexp(sequence, 0, head) = fmaf(block_maximum, scale, log2f(total));
}
