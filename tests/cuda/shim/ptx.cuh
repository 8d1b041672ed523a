// Takes the place of the kernels' own ptx.cuh. The layouts are those of the PTX manual, under "Warp-level matrix load
// instruction: ldmatrix" and "Matrix Fragments for mma.m16n8k16 with floating point type".
#pragma once

#define DECLARE_SHARED(kernel, Type) EXPORT const unsigned kernel##_shared_bytes = sizeof(Type)

template <class T> T& get_shared() {
    if (sizeof(T) > dynamic_shared_bytes) refuse("the launch has too little dynamic shared memory");
    return *(T*)dynamic_shared;
}

inline void prefetch_to_l2(const void*) {}

inline float fast_reciprocal(float x) { return 1 / x; }
inline float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_f16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

#if __CUDA_ARCH__ >= 800

namespace shim {

inline unsigned to_bf16(float x) {
    unsigned bits = __float_as_uint(x), kept = bits >> 16, rest = bits & 0xffff;
    return x != x ? 0x7fff : kept + (rest > 0x8000 || (rest == 0x8000 && kept % 2));
}

inline float half_of(unsigned pair, int half) { return __uint_as_float(pair >> 16 * half << 16); }

// A thread's unfinished copies, oldest first, each with the number of its group.
inline struct Copies {
    struct {
        void* to;
        const void* from;
        int byte_count;
        unsigned group;
    } ring[64];
    unsigned first, end, committed;
} copies[1024];

}  // namespace shim

inline unsigned to_bf16_pair(float low, float high) { return shim::to_bf16(low) | shim::to_bf16(high) << 16; }

// The bytes are NaN from the start of a copy until it has been waited for.
inline void start_copy(void* shared, const void* global, int byte_count) {
    shim::Copies& own = shim::copies[threadIdx.x];
    if (((long)shared | (long)global) % 16) refuse("cp.async is not aligned");
    if (own.end - own.first == 64) refuse("too many copies are under way");
    __builtin_memset(shared, 0xff, 16);
    own.ring[own.end++ % 64] = {shared, global, byte_count, own.committed};
}

inline void commit_copies() { shim::copies[threadIdx.x].committed++; }

template <int PENDING> inline void await_copies() {
    shim::Copies& own = shim::copies[threadIdx.x];
    for (; own.first != own.end && own.committed - own.ring[own.first % 64].group > PENDING; own.first++) {
        auto& copy = own.ring[own.first % 64];
        __builtin_memset(copy.to, 0, 16);
        if (copy.byte_count > 0) __builtin_memcpy(copy.to, copy.from, copy.byte_count);
    }
}

// Each group of four lanes gets one row of each matrix, or one column.
template <bool TRANSPOSED> inline void load_matrices(unsigned (&pairs)[4], const void* row) {
    struct Row {
        unsigned short at[8];
    };
    if ((long)row % 16) refuse("ldmatrix is not aligned");
    const Row* rows = shim::exchange(*(const Row*)row);
    unsigned group = shim::lane() / 4, place = shim::lane() % 4 * 2;
    for (int matrix = 0; matrix < 4; matrix++, rows += 8) {
        auto element = [&](int i) -> unsigned { return TRANSPOSED ? rows[place + i].at[group] : rows[group].at[place + i]; };
        pairs[matrix] = element(0) | element(1) << 16;
    }
}

inline void run_warp_mma(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Held {
        unsigned a[4], b[2];
    };
    const Held* lanes = shim::exchange(Held{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    for (int i = 0; i < 4; i++) {
        // Of A, a lane's group is the row, plus 8 in its odd registers. Of B, the group is the column. In both, the
        // later half of the registers is 8 deeper.
        int row = shim::lane() / 4 + 8 * (i / 2), column = shim::lane() % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k++)
            sums[i] += shim::half_of(lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2], k % 2) *
                       shim::half_of(lanes[column * 4 + k % 8 / 2].b[k / 8], k % 2);
    }
}

#endif
