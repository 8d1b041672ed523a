// The forward pass of flash attention. See attention.cuh.
#include "attention.cuh"

constexpr int TILE_TOKENS = TENSOR_CORES ? 64 : 32;
using Shared = AttentionTiles<TILE_TOKENS, 1>;
DECLARE_SHARED(compute_attention, Shared);

KERNEL(THREADS) compute_attention(Attention a) {
    Shared& tiles = get_shared<Shared>();
    BlockCoord block(a, a.query_heads, false);
    int cached_count = a.count_cached(block.sequence), key_head = a.get_key_head(block.head);
    Matrix queries[] = {a.view_qkv(block.sequence, block.head)};
    Matrix context[] = {a.view_context(block.sequence, key_head), a.view_context(block.sequence, key_head + a.kv_heads)};
    float scale = a.get_scale();
    u32 row_seeds[2];
    auto prepare = [&] {
        if constexpr (DROPOUT) UNROLL for (int half = 0; half < 2; half++)
            row_seeds[half] = Dropout::get_row_seed(a.dropout.get_sequence_seed(block.sequence), block.head * a.positions.length + block.get_token(half));
    };

    // Of each of the lane's two rows: the maximum scaled score so far, and the lane's part of the softmax's denominator.
    Pack<2> maximum = {LOWEST, LOWEST}, total = {};
    ChunkSums out = {};
    int first_query = cached_count + block.get_group_token();
    TokenRange keys = {0, cached_count + min(block.first_token + BLOCK_TOKENS, a.positions.length), 0, first_query + GROUP_TOKENS};
    tiles.iterate(queries, block.first_token, context, keys, [](int, int) {}, prepare, [&](int first_key, int stage, auto& results) {
        auto& scores = results[0];
        if (first_key + TILE_TOKENS > first_query)
            scores.visit_each([&](float& score, int half, int column) {
                if (first_key + column > cached_count + block.get_token(half)) score = LOWEST;
            });

        Pack<2> tile_maximum = {LOWEST, LOWEST}, correction;
        scores.visit_each([&](float score, int half, int) { tile_maximum[half] = fmaxf(tile_maximum[half], score); });
        UNROLL for (int half = 0; half < 2; half++) {
            float previous = maximum[half];
            maximum[half] = fmaxf(previous, reduce_max<4>(tile_maximum[half]) * scale);
            correction[half] = fast_exp2(previous - maximum[half]);
            total[half] *= correction[half];
        }
        UNROLL for (int n = 0; n < CHUNK_FRAGMENTS; n++) UNROLL for (int i = 0; i < 8; i++)
            out[0][n][i] *= correction[AccumulatorFragment::get_half(i)];

        scores.visit_each([&](float& score, int half, int column) {
            score = fast_exp2(fmaf(score, scale, -maximum[half]));
            total[half] += score;
            if (DROPOUT && !a.dropout.is_kept(row_seeds[half], first_key + column)) score = 0;
        });
        run_chained_mma(out, scores.fragments, tiles.streamed[stage][1]);
    });

    Pack<2> factors;
    UNROLL for (int half = 0; half < 2; half++) {
        total[half] = reduce_sum<4>(total[half]);
        factors[half] = (DROPOUT ? a.dropout.gain : 1) * fast_reciprocal(total[half]);
        if (int token = block.get_token(half); token < a.positions.length && get_lane() % 4 == 0 && blockIdx.y == 0)
            *a.locate_logsumexp(block.sequence, token, block.head) = maximum[half] + log2f(total[half]);
    }
    block.write_chunk(a, a.out, a.query_heads, block.head, out, factors, tiles.resident[0]);
}
