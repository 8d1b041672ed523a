// Where attention finds its queries, keys and values. The host defines HEAD_DIM.
#pragma once
#include "dropout.cuh"
#include "matrix.cuh"

// A head is processed in chunks of at most 64 columns.
constexpr int CHUNKS = div_ceil(HEAD_DIM, 64);

// For each slot: the key heads and then the value heads, each [capacity, HEAD_DIM]. Disabled if `data` is null.
struct KvCache {
    char* data;
    const u32* slots;
    int capacity;
    Storage storage;
};

// Head indices count through a row of `qkv`: queries, keys, values.
struct Attention {
    // [rows, (query_heads + 2 · kv_heads) · HEAD_DIM] and [rows, query_heads · HEAD_DIM].
    TaggedPointer qkv, out;
    // [query_heads, rows], in base 2.
    float* logsumexp;
    KvCache cache;
    BatchPositions positions;
    Dropout dropout;
    int rows, query_heads, kv_heads;
    int padding;

    DEVICE int count_heads() const { return query_heads + 2 * kv_heads; }
    DEVICE int get_key_head(int query_head) const { return query_heads + query_head / (query_heads / kv_heads); }
    // Generation keeps its activations in f32.
    DEVICE bool has_cache() const { return !BF16_ELEMENTS && cache.data; }
    DEVICE int count_cached(int sequence) const { return has_cache() ? positions.get_start(sequence) : 0; }

    // Converts a dot product into an exponent of 2.
    DEVICE float get_scale() const { return LOG2_E * rsqrtf(HEAD_DIM); }

    // Of one head of one token, in a buffer with `head_count` heads a row.
    DEVICE i64 get_offset(int head_count, int sequence, int token, int head) const {
        return (i64(sequence * positions.length + token) * head_count + head) * HEAD_DIM;
    }

    DEVICE float* locate_logsumexp(int sequence, int token, int head) const {
        return logsumexp + i64(head) * rows + sequence * positions.length + token;
    }

    // [length, HEAD_DIM].
    DEVICE Matrix view_head(TaggedPointer buffer, int head_count, int sequence, int head) const {
        const Element* data = buffer.as() + get_offset(head_count, sequence, 0, head);
        return view_rows((const char*)data, positions.length, head_count * HEAD_DIM, BF16_ELEMENTS ? BF16 : F32);
    }

    DEVICE Matrix view_qkv(int sequence, int head) const { return view_head(qkv, count_heads(), sequence, head); }

    // A key or value head up to the sequence's last token, from the cache if there is one.
    DEVICE Matrix view_context(int sequence, int head) const {
        if (!has_cache()) return view_qkv(sequence, head);
        return view_rows(locate_cached(cache.slots[sequence], head, 0), count_cached(sequence) + positions.length, HEAD_DIM, cache.storage);
    }

    DEVICE char* locate_cached(int slot, int head, int position) const {
        i64 row = (i64(slot) * 2 * kv_heads + head - query_heads) * cache.capacity + position;
        return cache.data + row * HEAD_DIM * count_bytes(cache.storage);
    }

    DEVICE static int count_bytes(Storage storage) { return storage == F32 ? 4 : 2; }

    DEVICE Matrix view_rows(const char* data, int row_count, int stride, Storage storage) const {
        return {data, row_count, HEAD_DIM, stride, PANEL, storage, (i64(data) | stride * count_bytes(storage)) % 16 == 0};
    }
};
