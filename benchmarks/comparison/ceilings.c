// Loops that do nothing but multiply or read, in the widest vectors that the compiler finds on this machine.
// Each returns how many operations or bytes it got through; a multiplication and an addition count as two.
#include <stdint.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define CHAINS 12  // independent sums: enough to hide the latency, and few enough to stay in registers
#define EACH_CHAIN _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++)

typedef float floats __attribute__((vector_size(BYTES)));
typedef int32_t ints __attribute__((vector_size(BYTES)));

#if defined(__x86_64__)
#include <immintrin.h>
#define OPAQUE(x) __asm__ volatile("" : "+v"(x))  // so that the compiler can neither fold nor drop the work
#else
#define OPAQUE(x) __asm__ volatile("" : "+w"(x))
#endif

#if defined(__AMX_INT8__) || defined(__ARM_FEATURE_MATMUL_INT8)
// Matrix units go beyond any dot product, so this loop would be no ceiling.
#elif defined(__AVX512VNNI__)
#define DOT(sum, x) (ints) _mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)x)
#elif defined(__AVXVNNI__) && BYTES == 32
#define DOT(sum, x) (ints) _mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)x)
#elif defined(__AVX2__) && BYTES == 32
// Five instructions for two vectors, which is the fewest that leave each input eight bits. Other engines take six.
#define VECTORS 2
#define DOT(sum, x) ({ \
    __m256i first = _mm256_maddubs_epi16((__m256i)x, (__m256i)x); \
    OPAQUE(x); \
    sum + (ints) _mm256_madd_epi16(_mm256_add_epi16(first, _mm256_maddubs_epi16((__m256i)x, (__m256i)x)), (__m256i)x); })
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#define DOT(sum, x) (ints) vdotq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)x)
#endif

#ifndef VECTORS
#define VECTORS 1
#endif

#define MULTIPLY(type, step)                            \
    type sums[CHAINS] = {0}, x = (type){0} + 1;         \
    OPAQUE(x);                                          \
    for (int64_t i = 0; i < steps; i++) EACH_CHAIN {    \
        type sum = sums[c];                             \
        OPAQUE(x);                                      \
        sum = step;                                     \
        OPAQUE(sum);                                    \
        sums[c] = sum;                                  \
    }

int64_t float32(int64_t steps) {
    MULTIPLY(floats, sum + x * x)
    return steps * CHAINS * 2 * (BYTES / 4);
}

#ifdef DOT
int64_t int8(int64_t steps) {
    MULTIPLY(ints, DOT(sum, x))
    return steps * CHAINS * 2 * BYTES * VECTORS;
}
#endif

// One core needs several streams at once to keep the memory busy.
int64_t memory(const ints *data, int64_t bytes, int64_t streams) {
    int64_t length = bytes / BYTES / streams;
    ints sum = {0};
    for (int64_t i = 0; i < length; i++)
        for (int64_t s = 0; s < streams; s++) sum ^= data[s * length + i];
    OPAQUE(sum);
    return length * streams * BYTES;
}
