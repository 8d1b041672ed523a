// The gradients of the keys and the values. See attention.cuh.
#include "attention.cuh"

constexpr int TILE_TOKENS = TENSOR_CORES ? (CHUNKS == 1 && CHUNK <= 32 ? 64 : 32) : 16;

struct Shared : AttentionTiles<TILE_TOKENS, 2> {
    // Of the streamed queries, in the pairs that a lane needs.
    Vector<QueryStatistics, 2> statistics[STAGES][TILE_TOKENS / 2];
};
DECLARE_SHARED(compute_key_gradients, Shared);

KERNEL(THREADS) compute_key_gradients(Attention a, TaggedPointer d_qkv, TaggedPointer d_out, const QueryStatistics* all_statistics) {
    Shared& tiles = get_shared<Shared>();
    BlockCoord block(a, a.kv_heads, true);
    int sequence = block.sequence, key_head = a.query_heads + block.head, group_size = a.query_heads / a.kv_heads;
    Matrix resident[] = {a.view_qkv(sequence, key_head), a.view_qkv(sequence, key_head + a.kv_heads)};
    float scale = a.get_scale();
    u32 sequence_seed = DROPOUT ? a.dropout.get_sequence_seed(sequence) : 0;

    ChunkSums d_keys = {}, d_values = {};
    int first_key = block.get_group_token();
    TokenRange queries = {block.first_token, a.positions.length, first_key, a.positions.length};
    ROLLED for (int head = block.head * group_size; head < (block.head + 1) * group_size; head++) {
        Matrix streamed[] = {a.view_qkv(sequence, head), a.view_head(d_out, a.query_heads, sequence, head)};
        const QueryStatistics* head_statistics = all_statistics + get_statistics_offset(a, sequence, head);
        auto fetch_statistics = [&](int first_query, int stage) {
            if (threadIdx.x < TILE_TOKENS / 2) start_copy(&tiles.statistics[stage][threadIdx.x], head_statistics + first_query + 2 * threadIdx.x, 16);
        };
        tiles.iterate(resident, block.first_token, streamed, queries, fetch_statistics, [] {}, [&](int first_query, int stage, auto& results) {
            auto &scores = results[0], &gradients = results[1];
            if (first_query < first_key + GROUP_TOKENS)
                scores.visit_each([&](float& score, int half, int column) {
                    if (first_query + column < block.get_token(half)) score = LOWEST;
                });
            scores.visit_each_with(gradients, [&](float& score, float& gradient, int half, u32 column) {
                u32 row_seed = Dropout::get_row_seed(sequence_seed, head * a.positions.length + first_query + column);
                float dropout_factor = !DROPOUT ? 1 : a.dropout.is_kept(row_seed, block.get_token(half)) ? a.dropout.gain : 0;
                Vector<QueryStatistics, 2> pair = tiles.statistics[stage][column / 2];
                (column % 2 ? pair.at[1] : pair.at[0]).differentiate(score, gradient, scale, dropout_factor);
            });
            run_chained_mma(d_values, scores.fragments, tiles.streamed[stage][1]);
            run_chained_mma(d_keys, gradients.fragments, tiles.streamed[stage][0]);
        });
        // The next head overwrites the tiles.
        __syncthreads();
    }
    block.write_chunk(a, d_qkv, a.count_heads(), key_head, d_keys, {scale / LOG2_E, scale / LOG2_E}, tiles.resident[0]);
    block.write_chunk(a, d_qkv, a.count_heads(), key_head + a.kv_heads, d_values, {1, 1}, tiles.resident[1]);
}
