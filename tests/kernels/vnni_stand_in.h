// VNNI's two products, and with AVX512_STAND_IN the AVX-512 instructions that simd.h uses, on a CPU with AVX2 alone.
// Each follows Intel's manual. This is included before the kernels' source, which then compiles as for such a CPU.
#include <immintrin.h>
#include <stdint.h>

#define VNNI_STAND_IN

namespace {

template <typename A, typename B, typename Ints>
Ints add_products(Ints sum, Ints a, Ints b) {
  constexpr int kEach = 4 / sizeof(A), kCount = sizeof(Ints) / sizeof(A);
  A left[kCount];
  B right[kCount];
  __builtin_memcpy(left, &a, sizeof a), __builtin_memcpy(right, &b, sizeof b);
  for (int at = 0; at < kCount; ++at) sum[at / kEach] = uint32_t(sum[at / kEach]) + uint32_t(left[at] * right[at]);
  return sum;
}

template <typename Ints>
Ints dot4(Ints sum, Ints w, Ints x) { return add_products<uint8_t, int8_t>(sum, w, x); }
template <typename Ints>
Ints dot2(Ints sum, Ints a, Ints b) { return add_products<int16_t, int16_t>(sum, a, b); }

#ifdef AVX512_STAND_IN
#define __AVX512VNNI__ 1

template <typename Half, typename Whole>
Half half_of(Whole x, int which) {
  Half half;
  __builtin_memcpy(&half, reinterpret_cast<const char*>(&x) + which * sizeof half, sizeof half);
  return half;
}

template <typename Whole, typename Half>
Whole joined(Half low, Half high) {
  const Half halves[2] = {low, high};
  Whole whole;
  __builtin_memcpy(&whole, halves, sizeof whole);
  return whole;
}

__m512i permuted(__m512i order, __m512i x) { return (__m512i)__builtin_shuffle((__v16si)x, (__v16si)order); }

// Most work within each 128 bits, and so are AVX2's instruction on each half.
#define FLOATS(x) half_of<__m256>(x, which)
#define INTS(x) half_of<__m256i>(x, which)
#define BY_HALVES(Whole, half) ({ auto on = [&](int which) { return half; }; joined<Whole>(on(0), on(1)); })

#undef _mm512_shuffle_ps
#undef _mm512_extractf32x8_ps
#define _mm512_fmadd_ps(a, b, c) BY_HALVES(__m512, _mm256_fmadd_ps(FLOATS(a), FLOATS(b), FLOATS(c)))
#define _mm512_sqrt_ps(x) BY_HALVES(__m512, _mm256_sqrt_ps(FLOATS(x)))
#define _mm512_unpacklo_ps(a, b) BY_HALVES(__m512, _mm256_unpacklo_ps(FLOATS(a), FLOATS(b)))
#define _mm512_unpackhi_ps(a, b) BY_HALVES(__m512, _mm256_unpackhi_ps(FLOATS(a), FLOATS(b)))
#define _mm512_shuffle_ps(a, b, order) BY_HALVES(__m512, _mm256_shuffle_ps(FLOATS(a), FLOATS(b), order))
#define _mm512_cvtph_ps(x) BY_HALVES(__m512, _mm256_cvtph_ps(half_of<__m128i>(x, which)))
#define _mm512_cvtepu16_epi32(x) BY_HALVES(__m512i, _mm256_cvtepu16_epi32(half_of<__m128i>(x, which)))
#define _mm512_cvtps_epi32(x) BY_HALVES(__m512i, _mm256_cvtps_epi32(FLOATS(x)))
#define _mm512_broadcast_i32x4(x) BY_HALVES(__m512i, _mm256_broadcastsi128_si256(x))
#define _mm512_shuffle_epi8(a, b) BY_HALVES(__m512i, _mm256_shuffle_epi8(INTS(a), INTS(b)))
#define _mm512_packs_epi16(a, b) BY_HALVES(__m512i, _mm256_packs_epi16(INTS(a), INTS(b)))
#define _mm512_packs_epi32(a, b) BY_HALVES(__m512i, _mm256_packs_epi32(INTS(a), INTS(b)))
#define _mm512_castps512_ps256(x) half_of<__m256>(x, 0)
#define _mm512_extractf32x8_ps(x, which) half_of<__m256>(x, which)
#define _mm512_permutexvar_epi32 permuted
#define _mm512_test_epi32_mask(a, b) ({ int bits = 0; for (int at = 0; at < 16; ++at) bits |= !!(((__v16si)(a))[at] & ((__v16si)(b))[at]) << at; bits; })
#define _mm512_reduce_add_ps(x) ({ float sum = 0; for (int at = 0; at < 16; ++at) sum += x[at]; sum; })
#define _mm512_reduce_max_ps(x) ({ float most = x[0]; for (int at = 1; at < 16; ++at) most = most > x[at] ? most : x[at]; most; })
#endif

}  // namespace
