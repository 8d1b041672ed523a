// All the inline PTX, and dynamic shared memory. The CPU shim replaces this file and compiles every other one unchanged.
#pragma once

// Declares that `kernel` needs a `Type` in dynamic shared memory. The host reads the size when it loads the kernel.
#define DECLARE_SHARED(kernel, Type) extern "C" __device__ const unsigned kernel##_shared_bytes = sizeof(Type)

template <class T> __device__ inline T& get_shared() {
    extern __shared__ __align__(128) char dynamic_shared[];
    return *(T*)dynamic_shared;
}

__device__ inline float from_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned short to_f16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// Accurate to 2 ulp. Subnormal results become 0.
__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Accurate to 1 ulp.
__device__ inline float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline void prefetch_to_l2(const void* global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

#if __CUDA_ARCH__ >= 800

__device__ inline unsigned to_bf16_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Starts to write 16 bytes: the first `byte_count` from `global`, and then zeros. The copies up to each commit are a group.
__device__ inline void start_copy(void* shared, const void* global, int byte_count) {
    unsigned to = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(__cvta_generic_to_global(global)), "r"(byte_count)
                 : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the last `PENDING`.
template <int PENDING> __device__ inline void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A warp loads four 8 x 8 matrices of 16-bit elements. Lane `8i + r` passes the address of row `r` of matrix `i`.
template <bool TRANSPOSED> __device__ inline void load_matrices(unsigned (&pairs)[4], const void* row) {
    unsigned from = __cvta_generic_to_shared(row);
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(from)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(from)
                     : "memory");
}

// A warp adds a[16, 16] · b[16, 8] to sums[16, 8], of which each lane has four.
__device__ inline void run_warp_mma(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
