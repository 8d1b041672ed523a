// What NVRTC gives a kernel without any header, for a C++ compiler of the CPU.
#pragma once
#include "threads.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// One block runs at a time.
#define __shared__ static

extern "C" {
float fmaxf(float, float), fminf(float, float), sqrtf(float), erff(float), exp2f(float);
float logf(float), log2f(float), log1pf(float), expm1f(float), fmaf(float, float, float);
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

inline void __syncthreads() { meet(Stop::AT_BLOCK); }
inline void __syncwarp() { meet(Stop::AT_WARP); }

namespace shim {

inline unsigned lane() { return threadIdx.x % 32; }

// How many exchanges each thread has made.
inline unsigned exchanges[1024];

// Gives every lane the values of all. A lane that runs ahead writes the other half.
template <class T> const T* exchange(T value) {
    static T values[2][32];
    T* half = values[exchanges[threadIdx.x]++ % 2];
    half[lane()] = value;
    __syncwarp();
    return half;
}

// Takes a kernel's arguments from one buffer, each at its type's alignment.
template <class T> T next_argument(const char* arguments, unsigned long& end) {
    T value = {};
    end = (end + alignof(T) - 1) / alignof(T) * alignof(T);
    if (arguments) __builtin_memcpy(&value, arguments + end, sizeof value);
    end += sizeof value;
    return value;
}

// Calls the kernel if there are arguments, and gives their length. Braces evaluate them from left to right.
template <class... T> unsigned long call(void (*kernel)(T...), const char* arguments) {
    struct Call {
        Call(void (*kernel)(T...), T... values) {
            if (kernel) kernel(values...);
        }
    };
    unsigned long end = 0;
    Call{arguments ? kernel : nullptr, next_argument<T>(arguments, end)...};
    return end;
}

inline void prepare() { __builtin_memset(exchanges, 0, sizeof exchanges); }

}  // namespace shim

inline float __shfl_xor_sync(unsigned, float x, int distance) { return shim::exchange(x)[shim::lane() ^ distance]; }

template <class T> T __shfl_sync(unsigned, T x, int from, int width) {
    return shim::exchange(x)[shim::lane() / width * width + from];
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const bool* votes = shim::exchange(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= unsigned(votes[lane]) << lane;
    return bits;
}

// The shim's NVRTC appends one of these for each kernel.
#define DESCRIBE(name, threads)                                                       \
    EXPORT const Kernel shim_##name = {#name, threads, shim::call(name, nullptr),     \
                                       [](const char* arguments) { shim::call(name, arguments); }, shim::prepare};
