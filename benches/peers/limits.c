// What one thread of this CPU can do at most: `limits f32|int16|bf16|int8`, or `limits BYTES` for reading so many.
// It prints operations or bytes a second. Compile it with -O2 -march=native. It is for x86-64 with AVX2 or more.
#include <immintrin.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#ifdef __AVX512F__
typedef __m512i Vector;
#else
typedef __m256i Vector;
#endif

enum { SUMS = 12, ROUNDS = 100000, LANES = sizeof(Vector) / 4 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Defines a function that runs `instructions` on independent sums, and gives its operations. %1 is a spare register.
#define PRODUCTS(name, instructions, products)                                              \
    static double name(void) {                                                              \
        Vector sums[SUMS] = {0}, factor = {0}, spare;                                       \
        for (int round = 0; round < ROUNDS; round++) {                                      \
            _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++)                         \
                __asm__ volatile(instructions : "+x"(sums[i]), "=&x"(spare) : "x"(factor)); \
        }                                                                                   \
        return 2.0 * products * LANES * SUMS * ROUNDS;                                      \
    }

PRODUCTS(f32, "vfmadd231ps %2, %2, %0", 1)
PRODUCTS(int16, "vpmaddwd %2, %2, %1; vpaddd %1, %0, %0", 2)
PRODUCTS(bf16, "vdpbf16ps %2, %2, %0", 2)
#ifdef __AVX512VNNI__
PRODUCTS(int8, "vpdpbusd %2, %2, %0", 4)
#else
PRODUCTS(int8, "vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0", 4)
#endif

static Vector *memory;
static size_t vectors;

// Four streams at once are faster than one.
static double read_all(void) {
    for (size_t i = 0, part = vectors / 4; i < part; i++)
        __asm__ volatile("" ::"x"(memory[i]), "x"(memory[i + part]), "x"(memory[i + 2 * part]), "x"(memory[i + 3 * part]));
    return vectors * sizeof(Vector);
}

int main(int count, char **words) {
    if (count != 2) return 2;
    const char *what = words[1];
    double (*work)(void) = !strcmp(what, "f32") ? f32 : !strcmp(what, "int16") ? int16 : !strcmp(what, "bf16") ? bf16
                         : !strcmp(what, "int8") ? int8 : read_all;
    if (work == read_all) {
        size_t huge_page = 2 << 20, bytes = (atol(what) / huge_page + 1) * huge_page;
        vectors = atol(what) / sizeof(Vector), memory = aligned_alloc(huge_page, bytes);
        madvise(memory, bytes, MADV_HUGEPAGE);
        memset(memory, 1, bytes);
    }
    // The best of several laps, since a neighbour on the machine can only slow one down.
    double best = 0;
    for (int lap = 0; lap < 10; lap++) {
        double done = 0, started = now();
        while (now() - started < 0.05) done += work();
        if (done / (now() - started) > best) best = done / (now() - started);
    }
    printf("%.0f\n", best);
}
