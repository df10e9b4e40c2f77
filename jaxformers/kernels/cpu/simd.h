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
typedef float Four __attribute__((vector_size(16)));

// dot4 adds to each lane the products of four stored weights with four activations. A weight is stored
// plus 128; where kSeesOffset, dot4 multiplies it as it is and the caller takes the excess off.
// With SUMS_IN_16_BITS there is no dot4: see rounding.h. dot2 is the same for two 16-bit integers,
// and is one instruction where kHasDot2. Its sums wrap around, as those over a page's stale keys may.
// to_bytes narrows four vectors to one. look_up takes each byte from a table of 16, which in_each_part makes.
// sum4 gives the sums of four vectors.
#if defined(__AVX512VNNI__)

constexpr int kTileRows = 6, kTileVectors = 4;
constexpr bool kSeesOffset = true, kHasDot2 = true;
#ifndef VNNI_STAND_IN
// Given the intrinsics, GCC copies every sum to another register and back.
INLINE Ints dot4(Ints sum, Ints w, Ints x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
}
INLINE Ints dot2(Ints sum, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
INLINE bool any(Ints x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x); }
INLINE Bits in_each_part(const uint8_t* table) { return (Bits)_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)); }
INLINE Bits look_up(Bits table, Bits codes) { return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes); }
INLINE Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE Floats from_float16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Floats from_bfloat16(Halves x) { return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)x) << 16); }
INLINE Ints to_bytes(const Ints (&x)[4]) {
  const __m512i mixed = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]), _mm512_packs_epi32((__m512i)x[2], (__m512i)x[3]));
  return (Ints)_mm512_permutexvar_epi32((__m512i)Ints{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}, mixed);
}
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

constexpr int kTileVectors = 2;
constexpr bool kSeesOffset = true, kHasDot2 = true;
#if defined(AVX_VNNI)
// The assembler needs no flag for these. Without the prefix they are AVX-512's, which lets its CPUs test this code.
#ifndef VEX
#define VEX "%{vex%} "
#endif
constexpr int kTileRows = 6;
#ifndef VNNI_STAND_IN
INLINE Ints dot4(Ints sum, Ints w, Ints x) {
  asm(VEX "vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
  return sum;
}
INLINE Ints dot2(Ints sum, Ints a, Ints b) {
  asm(VEX "vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
#endif
#else
constexpr int kTileRows = 4;
INLINE Ints dot2(Ints sum, Ints a, Ints b) {
  sum = (Ints)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b));
  asm("" : "+x"(sum));  // Or GCC adds up a whole unrolled loop's products first, and runs out of registers.
  return sum;
}
// For two vectors of weights: adds, in 16 bits, the products of `w` with four activations and of `far_w` with the four that
// lie 8 further on. Those sums are then widened, times two `steps`. With intrinsics, GCC spills some of the tile's sums.
INLINE void dot8(Ints (&sums)[2], const Ints (&w)[2], const Ints (&far_w)[2], const int8_t* x, const int16_t* steps) {
  Ints first, second, spread, spare;
  asm("vbroadcastss %[x], %[spread]\n"
      "vpmaddubsw %[spread], %[w0], %[first]\n"
      "vpmaddubsw %[spread], %[w1], %[second]\n"
      "vbroadcastss %[far_x], %[spread]\n"
      "vpmaddubsw %[spread], %[far_w0], %[spare]\n"
      "vpmaddubsw %[spread], %[far_w1], %[spread]\n"
      "vpaddw %[spare], %[first], %[first]\n"
      "vpaddw %[spread], %[second], %[second]\n"
      "vbroadcastss %[steps], %[spread]\n"
      "vpmaddwd %[spread], %[first], %[first]\n"
      "vpmaddwd %[spread], %[second], %[second]\n"
      "vpaddd %[first], %[sum0], %[sum0]\n"
      "vpaddd %[second], %[sum1], %[sum1]"
      : [sum0] "+x"(sums[0]), [sum1] "+x"(sums[1]), [first] "=&x"(first), [second] "=&x"(second), [spread] "=&x"(spread), [spare] "=&x"(spare)
      : [w0] "x"(w[0]), [w1] "x"(w[1]), [far_w0] "x"(far_w[0]), [far_w1] "x"(far_w[1]), [x] "m"(*(const int8_t(*)[4])x),
        [far_x] "m"(*(const int8_t(*)[4])(x + 8)), [steps] "m"(*(const int16_t(*)[2])steps));
}
#define SUMS_IN_16_BITS
#endif
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
INLINE bool any(Ints x) { return !_mm256_testz_si256((__m256i)x, (__m256i)x); }
INLINE Bits in_each_part(const uint8_t* table) { return (Bits)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table)); }
INLINE Bits look_up(Bits table, Bits codes) { return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes); }
INLINE Ints nearest(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Floats from_bfloat16(Halves x) { return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)x) << 16); }
INLINE Ints to_bytes(const Ints (&x)[4]) {
  const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]), _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
  return (Ints)_mm256_permutevar8x32_epi32(mixed, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7});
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
constexpr bool kSeesOffset = false, kHasDot2 = false;
INLINE Ints dot2(Ints sum, Ints a, Ints b) {
  const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
  return (Ints)((Bits)sum + (Bits)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right)));
}
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
INLINE bool any(Ints x) { return vmaxvq_u32((Bits)x); }
INLINE Bits in_each_part(const uint8_t* table) { return (Bits)vld1q_u8(table); }
INLINE Bits look_up(Bits table, Bits codes) { return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }
INLINE Ints dot4(Ints sum, Ints w, Ints x) { return vdotq_s32(sum, (int8x16_t)((Bits)w ^ 0x80808080u), (int8x16_t)x); }
INLINE Ints nearest(Floats x) { return vcvtnq_s32_f32(x); }
INLINE Floats from_float16(Halves x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE Floats from_bfloat16(Halves x) { return (Floats)vshll_n_u16(x, 16); }
INLINE Ints to_bytes(const Ints (&x)[4]) {
  auto halves = [](Ints a, Ints b) { return (int8x16_t)vuzp1q_s16((int16x8_t)a, (int16x8_t)b); };
  return (Ints)vuzp1q_s8(halves(x[0], x[1]), halves(x[2], x[3]));
}
INLINE float largest(Floats x) { return vmaxvq_f32(x); }
INLINE float total(Floats x) { return vaddvq_f32(x); }
INLINE Four sum4(Floats a, Floats b, Floats c, Floats d) { return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)); }

#endif

// From 2^23 to 2^24, floats are the integers. So a small integer added to these bits is added to this float, and back.
constexpr float kMagic = 12582912;
constexpr int32_t kMagicBits = 0x4b400000;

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

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
// AVX2 has no shuffle of two whole vectors, so the general form takes twice the instructions.
INLINE void transpose(Floats (&x)[kLanes]) {
  Floats pairs[kLanes], fours[kLanes];
  UNROLL for (int i = 0; i < kLanes; i += 2) pairs[i] = _mm256_unpacklo_ps(x[i], x[i + 1]), pairs[i + 1] = _mm256_unpackhi_ps(x[i], x[i + 1]);
  UNROLL for (int i = 0; i < kLanes; i += 2) {
    const int from = (i & 4) + (i & 2) / 2;
    fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44), fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  UNROLL for (int i = 0; i < 4; ++i)
    x[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20), x[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
}
#endif

// Stops the compiler from loading a vector again for each of its uses.
template <typename Vector>
INLINE Vector in_register(Vector x) {
#if defined(__x86_64__) && !defined(VNNI_STAND_IN)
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

// Shares tasks among as many threads as the whole `work` (in multiplications) pays for.
template <typename Body>
void parallel(const Workers& workers, int64_t tasks, int64_t work, const Body& body) {
  const int64_t threads = min(min(workers.count(), tasks), work / 25000);
  if (threads < 2) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
  workers.run(tasks, threads, [](const void* closure, int64_t task) { (*static_cast<const Body*>(closure))(task); }, &body);
}

}  // namespace
}  // namespace jaxformers
