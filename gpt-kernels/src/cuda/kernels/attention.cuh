// What the three kernels of causal flash attention share.
//
// A block keeps BLOCK_TOKENS *resident* tokens of one head, 16 a warp, and iterates over tiles of the *streamed* tokens
// that they attend to or are attended by. The backward pass is two kernels, with resident queries and with resident
// keys, so that no two blocks add to the same gradient and a seed repeats its bytes.
//
// The host defines BF16_ELEMENTS, ALIGNED, DROPOUT, BLOCK_TOKENS and HEAD_DIM. Of a head's CHUNKS, a block writes only
// the chunk blockIdx.y, but needs all of them for its scores.
#pragma once
#include "heads.cuh"
#include "mma.cuh"

constexpr int THREADS = BLOCK_TOKENS / FRAGMENT * WARP;
constexpr int CHUNK_FRAGMENTS = div_ceil(HEAD_DIM, CHUNKS * FRAGMENT), CHUNK = CHUNK_FRAGMENTS * FRAGMENT;
// With several chunks, the resident tiles change at each step too. Two blocks must fit in a consumer card's 100 KB.
constexpr int STAGES = !TENSOR_CORES || CHUNKS > 1 ? 1 : CHUNK <= 32 ? 3 : 2;
// The tokens of a group of four warps. A block has one or two groups.
constexpr int GROUP_TOKENS = 64;

using ResidentTile = SharedTile<BLOCK_TOKENS, CHUNK>;
using ChunkSums = AccumulatorFragment[1][CHUNK_FRAGMENTS];

// What the backward pass needs of a query, beside its vectors. Its buffer is [sequences, query_heads, padded length].
struct QueryStatistics {
    float logsumexp;
    // `d_out · out`, the mean of the gradients of its probabilities.
    float mean;

    // Replaces a score by its probability after dropout, and that probability's gradient by the score's, but for the scale.
    DEVICE void differentiate(float& score, float& gradient, float scale, float dropout_factor) const {
        float probability = fast_exp2(fmaf(score, scale, -logsumexp));
        score = probability * dropout_factor;
        gradient = probability * fmaf(gradient, dropout_factor, -mean);
    }
};

DEVICE int pad_length(const Attention& a) { return div_ceil(a.positions.length, GROUP_TOKENS) * GROUP_TOKENS; }

DEVICE i64 get_statistics_offset(const Attention& a, int sequence, int head) {
    return i64(sequence * a.query_heads + head) * pad_length(a);
}

// The tiles of one head have consecutive blocks, which share its keys and values in L2.
struct BlockCoord {
    int sequence, head, first_token;

    // The blocks with the most steps start first: the last queries, and the first keys.
    DEVICE BlockCoord(const Attention& a, int head_count, bool has_resident_keys) {
        u32 tile_count = div_ceil(a.positions.length, BLOCK_TOKENS), tile = blockIdx.x % tile_count;
        sequence = blockIdx.x / tile_count / head_count;
        head = blockIdx.x / tile_count % head_count;
        first_token = (has_resident_keys ? tile : tile_count - 1 - tile) * BLOCK_TOKENS;
    }

    DEVICE int get_group_token() const { return first_token + get_warp() * FRAGMENT / GROUP_TOKENS * GROUP_TOKENS; }

    // The resident token of one half of a lane's sums.
    DEVICE int get_token(int half) const { return first_token + get_warp() * FRAGMENT + AccumulatorFragment::get_row(2 * half); }

    // Writes this block's chunk of `head` to `buffer`, with each half of the rows multiplied by its factor. The sums
    // pass through the warp's own rows of `staging`, so that global memory is written in whole rows.
    DEVICE void write_chunk(const Attention& a, TaggedPointer buffer, int head_count, int head, const ChunkSums& sums,
                            Pack<2> factors, ResidentTile& staging) const {
        int warp_row = get_warp() * FRAGMENT;
        __syncwarp();
        UNROLL for (int n = 0; n < CHUNK_FRAGMENTS; n++) UNROLL for (int i = 0; i < 8; i += 2) {
            float factor = factors[AccumulatorFragment::get_half(i)];
            Element& pair = staging.at(warp_row + AccumulatorFragment::get_row(i), n * FRAGMENT + AccumulatorFragment::get_column(i));
            store_vector(&pair, Pack<2>{sums[0][n][i] * factor, sums[0][n][i + 1] * factor});
        }
        __syncwarp();
        constexpr u32 COPIES_PER_ROW = CHUNK / COPY_WIDTH;
        Element* to = buffer.as() + a.get_offset(head_count, sequence, first_token, head) + blockIdx.y * CHUNK;
        UNROLL for (u32 first = 0; first < FRAGMENT * COPIES_PER_ROW; first += WARP) {
            int row = warp_row + (first + get_lane()) / COPIES_PER_ROW, column = (first + get_lane()) % COPIES_PER_ROW * COPY_WIDTH;
            int count = first_token + row < a.positions.length ? HEAD_DIM - int(blockIdx.y * CHUNK) - column : 0;
            store(to + i64(row) * head_count * HEAD_DIM + column, count, load_vector<COPY_WIDTH>(&staging.at(row, column)));
        }
    }
};

// The scores of resident tokens against a tile of TILE_TOKENS streamed ones.
template <int TILE_TOKENS> struct Scores {
    AccumulatorFragment fragments[1][TILE_TOKENS / FRAGMENT];

    // Calls `visit(score, half, column)` for each of this lane's.
    template <class Visit> DEVICE void visit_each(Visit visit) {
        UNROLL for (int n = 0; n < TILE_TOKENS / FRAGMENT; n++) UNROLL for (int i = 0; i < 8; i++)
            visit(fragments[0][n][i], AccumulatorFragment::get_half(i), n * FRAGMENT + AccumulatorFragment::get_column(i));
    }

    // Calls `visit(score, other's score, half, column)`.
    template <class Visit> DEVICE void visit_each_with(Scores& other, Visit visit) {
        UNROLL for (int n = 0; n < TILE_TOKENS / FRAGMENT; n++) UNROLL for (int i = 0; i < 8; i++)
            visit(fragments[0][n][i], other.fragments[0][n][i], AccumulatorFragment::get_half(i), n * FRAGMENT + AccumulatorFragment::get_column(i));
    }
};

// Streamed tokens from `begin` up to `end`. This thread's group skips the tiles that the mask hides from it entirely.
struct TokenRange {
    int begin, end, group_begin, group_end;
};

// The shared memory of a kernel with MATMULS matmuls of scores for each tile, and the loop over those tiles.
template <int TILE_TOKENS, int MATMULS> struct AttentionTiles {
    ResidentTile resident[MATMULS];
    SharedTile<TILE_TOKENS, CHUNK> streamed[STAGES][2];

    // For each tile, calls `visit(first_token, stage, scores)`, where `scores[i]` is `resident[i] · streamed[i]ᵀ`, and
    // `streamed[stage]` holds this block's chunk. `fetch_more(first_token, stage)` may start further copies for a tile.
    template <class FetchMore, class Prepare, class Visit>
    DEVICE void iterate(const Matrix (&resident_heads)[MATMULS], int first_resident, const Matrix (&streamed_heads)[2],
                        TokenRange range, FetchMore fetch_more, Prepare prepare, Visit visit) {
        auto get_first_token = [&](int step) { return range.begin + step / CHUNKS * TILE_TOKENS; };
        auto fetch_resident = [&](int column) {
            UNROLL for (int i = 0; i < MATMULS; i++) resident[i].template fetch<THREADS>(resident_heads[i], {first_resident, column});
        };
        auto fetch = [&](int step, int stage) {
            // This block's own chunk comes last, and so stays for the visit.
            int column = (blockIdx.y + 1 + step) % CHUNKS * CHUNK;
            if constexpr (CHUNKS > 1) fetch_resident(column);
            UNROLL for (int i = 0; i < 2; i++) streamed[stage][i].template fetch<THREADS>(streamed_heads[i], {get_first_token(step), column});
            fetch_more(get_first_token(step), stage);
        };
        if constexpr (CHUNKS == 1) fetch_resident(0);

        Scores<TILE_TOKENS> scores[MATMULS];
        int step_count = div_ceil(range.end - range.begin, TILE_TOKENS) * CHUNKS;
        run_pipeline<STAGES>(step_count, fetch, prepare, [&](int step, int stage) {
            int first_token = get_first_token(step);
            if (BLOCK_TOKENS > GROUP_TOKENS && (first_token + TILE_TOKENS <= range.group_begin || first_token >= range.group_end)) return;
            if (step % CHUNKS == 0) UNROLL for (int i = 0; i < MATMULS; i++) scores[i] = {};
            UNROLL for (int i = 0; i < MATMULS; i++) {
                auto load_left = [&](int, int depth) { return LeftFragment::load<false>(resident[i], get_warp() * FRAGMENT, depth); };
                run_mma<CHUNK, false>(scores[i].fragments, load_left, streamed[stage][i]);
            }
            if (step % CHUNKS == CHUNKS - 1) visit(first_token, stage, scores);
        });
    }
};
