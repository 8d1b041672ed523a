// The gradient of the queries, and their statistics for attention_keys.cu. See attention.cuh.
#include "attention.cuh"

constexpr int TILE_TOKENS = TENSOR_CORES ? (CHUNKS == 1 ? 64 : 32) : 16;
using Shared = AttentionTiles<TILE_TOKENS, 2>;
DECLARE_SHARED(compute_query_gradients, Shared);

// Tokens past the sequence's end get statistics that make their probabilities 0.
DEVICE QueryStatistics compute_statistics(const Attention& a, TaggedPointer d_out, BlockCoord block, int token) {
    bool is_valid = token < a.positions.length;
    i64 offset = a.get_offset(a.query_heads, block.sequence, token, block.head);
    float logsumexp = is_valid ? *a.locate_logsumexp(block.sequence, token, block.head) : -LOWEST;
    float mean = 0;
    _Pragma("unroll 2") for (int first = 0; first < CHUNKS * CHUNK; first += 4 * PACK) {
        int column = first + get_lane() % 4 * PACK, count = is_valid ? HEAD_DIM - column : 0;
        Pack<> gradient = load(d_out.as() + offset + column, count), out = load(a.out.as() + offset + column, count);
        UNROLL for (int i = 0; i < PACK; i++) mean = fmaf(gradient[i], out[i], mean);
    }
    return {logsumexp, mean};
}

KERNEL(THREADS) compute_query_gradients(Attention a, TaggedPointer d_qkv, TaggedPointer d_out, QueryStatistics* all_statistics) {
    Shared& tiles = get_shared<Shared>();
    BlockCoord block(a, a.query_heads, false);
    int sequence = block.sequence, key_head = a.get_key_head(block.head);
    Matrix resident[] = {a.view_qkv(sequence, block.head), a.view_head(d_out, a.query_heads, sequence, block.head)};
    Matrix context[] = {a.view_qkv(sequence, key_head), a.view_qkv(sequence, key_head + a.kv_heads)};
    float scale = a.get_scale();

    QueryStatistics statistics[2];
    u32 row_seeds[2];
    auto prepare = [&] {
        UNROLL for (int half = 0; half < 2; half++) statistics[half] = compute_statistics(a, d_out, block, block.get_token(half));
        UNROLL for (int half = 0; half < 2; half++) {
            int token = block.get_token(half);
            if constexpr (DROPOUT) row_seeds[half] = Dropout::get_row_seed(a.dropout.get_sequence_seed(sequence), block.head * a.positions.length + token);
            statistics[half].mean = reduce_sum<4>(statistics[half].mean);
            if (token < pad_length(a) && get_lane() % 4 == 0 && blockIdx.y == 0)
                all_statistics[get_statistics_offset(a, sequence, block.head) + token] = statistics[half];
        }
    };

    ChunkSums d_queries = {};
    int first_query = block.get_group_token();
    TokenRange keys = {0, min(block.first_token + BLOCK_TOKENS, a.positions.length), 0, first_query + GROUP_TOKENS};
    tiles.iterate(resident, block.first_token, context, keys, [](int, int) {}, prepare, [&](int first_key, int stage, auto& results) {
        auto &scores = results[0], &gradients = results[1];
        if (first_key + TILE_TOKENS > first_query)
            scores.visit_each([&](float& score, int half, int column) {
                if (first_key + column > block.get_token(half)) score = LOWEST;
            });
        scores.visit_each_with(gradients, [&](float& score, float& gradient, int half, int column) {
            float dropout_factor = !DROPOUT ? 1 : a.dropout.is_kept(row_seeds[half], first_key + column) ? a.dropout.gain : 0;
            statistics[half].differentiate(score, gradient, scale, dropout_factor);
        });
        run_chained_mma(d_queries, gradients.fragments, tiles.streamed[stage][0]);
    });
    block.write_chunk(a, d_qkv, a.count_heads(), block.head, d_queries, {scale / LOG2_E, scale / LOG2_E}, tiles.resident[0]);
}
