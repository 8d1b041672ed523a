// Element types, vector loads and stores, and reductions over threads. `arguments.rs` mirrors the structs that kernels take.
//
// The host may define BF16_ELEMENTS, the type of activations, and ALIGNED: every row starts on 16 bytes and is padded
// to whole packs, so that loads need no branch and several can be in flight.
#pragma once
#include "ptx.cuh"

#ifndef BF16_ELEMENTS
#define BF16_ELEMENTS 0
#endif
#ifndef ALIGNED
#define ALIGNED 0
#endif
// The blocks that must fit on a multiprocessor together, which limits each thread's registers.
#ifndef MIN_BLOCKS
#define MIN_BLOCKS 1
#endif

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, MIN_BLOCKS)
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using u32 = unsigned;
using i64 = long long;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = ~0u;
// The threads of a block in elementwise kernels.
constexpr int BLOCK = 256;
// The elements that a thread processes at a time: 16 bytes of bf16.
constexpr int PACK = 8;
constexpr float LOG2_E = 1.44269504f;
// Below any score or logit, and finite, so that a difference of two is not NaN.
constexpr float LOWEST = -1e38f;

DEVICE constexpr int div_ceil(int a, int b) { return (a + b - 1) / b; }
DEVICE int get_lane() { return threadIdx.x % WARP; }
DEVICE int get_warp() { return threadIdx.x / WARP; }

struct bf16 {
    unsigned short bits;
};
struct f16 {
    unsigned short bits;
};

template <class T> constexpr bool IS_BF16 = false;
template <> constexpr bool IS_BF16<bf16> = true;

#if BF16_ELEMENTS
using Element = bf16;
#else
using Element = float;
#endif

#if __CUDA_ARCH__ < 800
DEVICE u32 to_bf16_pair(float low, float high) {
    auto round = [](float x) {
        u32 bits = __float_as_uint(x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}
#endif

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(f16 x) { return from_f16(x.bits); }
DEVICE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

DEVICE void assign(float& to, float x) { to = x; }
DEVICE void assign(f16& to, float x) { to.bits = to_f16(x); }
DEVICE void assign(bf16& to, float x) { to.bits = to_bf16_pair(x, 0); }

// Consecutive elements in registers.
template <int N = PACK> struct Pack {
    float at[N];
    DEVICE float& operator[](int i) { return at[i]; }
    DEVICE float operator[](int i) const { return at[i]; }
};

// Consecutive elements as they are in memory, which move in as few instructions as possible.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T at[N];
};

template <class T> DEVICE bool is_aligned(const void* address) { return i64(address) % alignof(T) == 0; }

// Loads N aligned elements, or gives zeros unless `is_valid`. bf16 converts a pair at a time.
template <int N, class T> DEVICE Pack<N> load_vector(const T* from, bool is_valid = true) {
    Pack<N> pack;
    if constexpr (sizeof(T) == 2 && N % 2 == 0) {
        Vector<u32, N / 2> pairs = {};
        if (is_valid) pairs = *(const Vector<u32, N / 2>*)from;
        UNROLL for (int i = 0; i < N; i++) {
            u32 pair = pairs.at[i / 2];
            if constexpr (IS_BF16<T>) pack[i] = __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
            else pack[i] = from_f16(pair >> i % 2 * 16);
        }
    } else {
        Vector<T, N> vector = {};
        if (is_valid) vector = *(const Vector<T, N>*)from;
        UNROLL for (int i = 0; i < N; i++) pack[i] = to_float(vector.at[i]);
    }
    return pack;
}

template <int N, class T> DEVICE void store_vector(T* to, const Pack<N>& pack) {
    if constexpr (IS_BF16<T> && N % 2 == 0) {
        Vector<u32, N / 2> pairs;
        UNROLL for (int i = 0; i < N / 2; i++) pairs.at[i] = to_bf16_pair(pack[2 * i], pack[2 * i + 1]);
        *(Vector<u32, N / 2>*)to = pairs;
    } else {
        Vector<T, N> vector;
        UNROLL for (int i = 0; i < N; i++) assign(vector.at[i], pack[i]);
        *(Vector<T, N>*)to = vector;
    }
}

// Loads the first `count` elements from any address; the others are 0. `count` may exceed N, or be negative.
template <int N = PACK, class T> DEVICE Pack<N> load_unaligned(const T* from, int count) {
    if (count >= N && is_aligned<Vector<T, N>>(from)) return load_vector<N>(from);
    Pack<N> pack;
    UNROLL for (int i = 0; i < N; i++) pack[i] = i < count ? to_float(from[i]) : 0;
    return pack;
}

// Stores the first `count` elements at any address.
template <int N, class T> DEVICE void store_unaligned(T* to, int count, const Pack<N>& pack) {
    if (count >= N && is_aligned<Vector<T, N>>(to)) return store_vector(to, pack);
    UNROLL for (int i = 0; i < N; i++) if (i < count) assign(to[i], pack[i]);
}

// With ALIGNED, these two access the whole pack if `count` is positive, and so a row's padding.
template <int N = PACK, class T> DEVICE Pack<N> load(const T* from, int count) {
    if constexpr (ALIGNED) return load_vector<N>(from, count > 0);
    else return load_unaligned<N>(from, count);
}

template <int N, class T> DEVICE void store(T* to, int count, const Pack<N>& pack) {
    if constexpr (!ALIGNED) store_unaligned(to, count, pack);
    else if (count > 0) store_vector(to, pack);
}

// A pointer to f32 or, if its lowest bit is set, to bf16.
struct TaggedPointer {
    char* tagged;

    DEVICE explicit operator bool() const { return tagged; }
    DEVICE bool is_bf16() const { return i64(tagged) & 1; }

    // For kernels that are compiled for its type.
    template <class T = Element> DEVICE T* as() const { return (T*)(tagged - IS_BF16<T>); }

    template <int N = PACK> DEVICE Pack<N> load(i64 index, int count) const {
        return is_bf16() ? ::load<N>(as<bf16>() + index, count) : ::load<N>(as<float>() + index, count);
    }

    template <int N> DEVICE void store(i64 index, int count, const Pack<N>& pack) const {
        if (is_bf16()) ::store(as<bf16>() + index, count, pack);
        else ::store(as<float>() + index, count, pack);
    }
};

// Rows in groups of `group`, which are `stride` elements apart. A group of several rows is some heads of one token.
struct Rows {
    TaggedPointer data;
    int count, width, group, stride;

    DEVICE i64 get_offset(u32 row) const { return group == 1 ? i64(row) * stride : i64(row / group) * stride + row % group * width; }
};

// The position of each row in its sequence. With a `stride` of 0, all sequences have the same start.
struct BatchPositions {
    const u32* starts;
    int length, stride;

    DEVICE int get_start(int sequence) const { return starts[sequence * stride]; }
    DEVICE int get_position(u32 row) const { return get_start(row / length) + row % length; }
};

// The pack of a thread, in a grid that has `threads_per_pack` threads for each pack of each row.
struct ThreadCoord {
    int row, column, count;

    DEVICE explicit ThreadCoord(int width, u32 block = blockIdx.x, int threads_per_pack = 1) {
        u32 pack = block * (BLOCK / threads_per_pack) + threadIdx.x / threads_per_pack;
        u32 packs_per_row = div_ceil(width, PACK);
        row = pack / packs_per_row;
        column = pack % packs_per_row * PACK;
        count = width - column;
    }
};

// Reduces a value over each THREAD_COUNT consecutive threads, in a fixed order. Every thread of the block must call it.
template <int THREAD_COUNT, class Combine> DEVICE float reduce_threads(float x, Combine combine) {
    UNROLL for (int distance = 1; distance < THREAD_COUNT && distance < WARP; distance *= 2)
        x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
    if constexpr (THREAD_COUNT > WARP) {
        constexpr int WARP_COUNT = THREAD_COUNT / WARP;
        __shared__ float warp_results[WARP];
        __syncthreads();
        if (get_lane() == 0) warp_results[get_warp()] = x;
        __syncthreads();
        x = reduce_threads<WARP_COUNT>(warp_results[threadIdx.x / THREAD_COUNT * WARP_COUNT + threadIdx.x % WARP_COUNT], combine);
    }
    return x;
}

template <int THREAD_COUNT> DEVICE float reduce_sum(float x) {
    return reduce_threads<THREAD_COUNT>(x, [](float a, float b) { return a + b; });
}

template <int THREAD_COUNT> DEVICE float reduce_max(float x) {
    return reduce_threads<THREAD_COUNT>(x, [](float a, float b) { return fmaxf(a, b); });
}
