// The few lines that differ between instruction sets, and vector helpers on top of them.
//
// Everything here and in the files that include it is private to one translation unit. Nothing from the
// standard library is instantiated, or the linker could hand one set's code to a CPU that lacks it.
#pragma once

#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 32")

namespace jaxformers {
namespace {

#if defined(__AVX512VNNI__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
typedef float Four __attribute__((vector_size(16)));

// dot4 adds to each lane the products of four stored weights with four activations. A weight is stored
// plus 128; where kSeesOffset, dot4 multiplies it as it is and the caller takes the excess off.
// sum4 gives the sums of four vectors.
#if defined(__AVX512VNNI__)

constexpr int kTileRows = 6, kTileVectors = 4;
constexpr bool kSeesOffset = true;
INLINE Ints dot4(Ints sum, Ints w, Ints x) { return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
INLINE Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE Floats from_float16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Floats from_bfloat16(Halves x) { return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)x) << 16); }
INLINE Floats from_bytes(Bytes x) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32((__m128i)x)); }
INLINE Bytes to_bytes(Ints x) { return (Bytes)_mm512_cvtepi32_epi8((__m512i)x); }
INLINE float largest(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE float total(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE Four sum4(Floats a, Floats b, Floats c, Floats d) {
  Floats ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  Floats cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  Floats all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

#elif defined(__AVX2__)

constexpr int kTileRows = 4, kTileVectors = 2;
constexpr bool kSeesOffset = false;
INLINE Ints dot4(Ints sum, Ints w, Ints x) {
  // With the weight's sign moved to the activation, a pair reaches at most 2 * 128 * 127: no saturation.
  __m256i weight = (__m256i)((Bits)w ^ 0x80808080u);
  __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weight), _mm256_sign_epi8((__m256i)x, weight));
  return sum + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
INLINE Ints nearest(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Floats from_bfloat16(Halves x) { return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)x) << 16); }
INLINE Floats from_bytes(Bytes x) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x))); }
INLINE Bytes to_bytes(Ints x) {
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  return (Bytes)_mm_packs_epi16(shorts, shorts)[0];
}
INLINE float largest(Floats x) {
  __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}
INLINE Four sum4(Floats a, Floats b, Floats c, Floats d) {
  Floats all = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}
INLINE float total(Floats x) { return sum4(x, x, x, x)[0]; }

#else

constexpr int kTileRows = 4, kTileVectors = 4;
constexpr bool kSeesOffset = false;
INLINE Ints dot4(Ints sum, Ints w, Ints x) { return vdotq_s32(sum, (int8x16_t)((Bits)w ^ 0x80808080u), (int8x16_t)x); }
INLINE Ints nearest(Floats x) { return vcvtnq_s32_f32(x); }
INLINE Floats from_float16(Halves x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE Floats from_bfloat16(Halves x) { return (Floats)vshll_n_u16(x, 16); }
INLINE Floats from_bytes(Bytes x) { return __builtin_convertvector(x, Floats); }
INLINE Bytes to_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }
INLINE float largest(Floats x) { return vmaxvq_f32(x); }
INLINE float total(Floats x) { return vaddvq_f32(x); }
INLINE Four sum4(Floats a, Floats b, Floats c, Floats d) { return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)); }

#endif

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }  // b if either is NaN.
INLINE Floats abs(Floats x) { return (Floats)((Bits)x & 0x7fffffffu); }

// Each lane's partner, `kDistance` lanes away, and which lanes are the upper of their pair.
template <int kDistance>
INLINE Floats partners(Floats x) {
  Floats swapped;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = x[lane ^ kDistance];
  return swapped;
}

template <int kDistance>
INLINE Ints upper_lanes() {
  Ints upper;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) upper[lane] = lane & kDistance;
  return upper != 0;
}

template <int kDistance = 1>
INLINE void transpose(Floats (&x)[kLanes]) {
  UNROLL for (int i = 0; i < kLanes; ++i)
    if (!(i & kDistance)) {
      const Floats a = x[i], b = x[i | kDistance];
      x[i] = upper_lanes<kDistance>() ? partners<kDistance>(b) : a;
      x[i | kDistance] = upper_lanes<kDistance>() ? b : partners<kDistance>(a);
    }
  if constexpr (2 * kDistance < kLanes) transpose<2 * kDistance>(x);
}

// Stops the compiler from loading a vector again for each of its uses.
INLINE Floats in_register(Floats x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#endif
  return x;
}

template <typename Vector = Floats, typename T>
INLINE Vector load(const T* from) {
  Vector x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

template <typename Vector, typename T>
INLINE void store(T* to, Vector x) {
  __builtin_memcpy(to, &x, sizeof x);
}

// These two touch no more than `count` elements. The lanes past them read as zero.
template <typename Vector = Floats, typename T>
INLINE Vector load(const T* from, int64_t count) {
  if (__builtin_expect(count * sizeof(T) >= sizeof(Vector), 1)) return load<Vector>(from);
  Vector x = {};
  __builtin_memcpy(&x, from, count * sizeof(T));
  return x;
}

template <typename Vector, typename T>
INLINE void store(T* to, Vector x, int64_t count) {
  if (__builtin_expect(count * sizeof(T) >= sizeof(Vector), 1)) return store(to, x);
  Vector spilled = x;
  __builtin_memcpy(to, &spilled, count * sizeof(T));
}

// Calls body(offset, count) over `size` floats. In the main loop `count` is a constant, so the checks
// in load and store vanish.
template <typename Body>
INLINE void each_vector(int64_t size, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) body(at, int64_t{kLanes});
  if (at < size) body(at, size - at);
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<count>) for a count from 1 to kMost, so that a ragged last tile is unrolled too.
template <int kMost, typename Body>
INLINE void with_constant(int64_t count, Body body) {
  if (count >= kMost) return body(Constant<kMost>{});
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, body);
}

// Shares tasks among the threads, unless the whole `work` (in multiplications) is too little to pay for that.
template <typename Body>
void parallel(const Workers& workers, int64_t tasks, int64_t work, const Body& body) {
  if (work < 50000 || tasks < 2) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
  workers.run(tasks, [](const void* closure, int64_t task) { (*static_cast<const Body*>(closure))(task); }, &body);
}

}  // namespace
}  // namespace jaxformers
