// Rounding a product's rows to bytes, with a scale for each block of inputs. quantized.py defines it.
#pragma once

#include "simd.h"

namespace jaxformers {
namespace {

constexpr int kVectors = kBlock / kLanes;
// So many rows pass over a block of weights while it is in the first cache.
constexpr int kGroup = 24;

// Four activations that were taken out of their row, and where their weights and their row's sums are.
struct Remainder {
  int32_t four;
  uint16_t weights_at, row;
};

// One block of inputs, for a group of rows.
struct alignas(64) RoundedBlock {
  int8_t values[kGroup][kBlock];
  // A row's integer sums begin at `start`. Read as floats, times `scale` and plus `shift`, they are its dot products.
  struct {
    int32_t start;
    float scale, shift;
  } rows[kGroup];
  int32_t remainder_count;
  Remainder remainders[kSaturates ? kGroup * kBlock / 4 : 1];
};

template <int kDistance>
INLINE Floats mix_lanes(Floats x) {
  x = x * (upper_lanes<kDistance>() ? splat(-1) : splat(1)) + partners<kDistance>(x);
  if constexpr (2 * kDistance < kLanes) return mix_lanes<2 * kDistance>(x);
  return x;
}

// The fast Walsh-Hadamard transform.
template <int kCount>
INLINE void rotate(Floats (&x)[kCount]) {
  UNROLL for (int v = 0; v < kCount; ++v) x[v] = mix_lanes<1>(x[v]);
  UNROLL for (int distance = 1; distance < kCount; distance *= 2)
    UNROLL for (int v = 0; v < kCount; ++v)
      if (!(v & distance)) {
        const Floats low = x[v], high = x[v | distance];
        x[v] = low + high;
        x[v | distance] = low - high;
      }
}

// Where dot4 saturates, it is exact while no two neighbouring activations add up to more than 128 in size. About one
// pair in twenty does. Its second value is taken out, to be multiplied apart.
INLINE void take_out_remainders(RoundedBlock& block, int row, int size) {
#if defined(__AVX2__)
  alignas(32) int32_t taken[kBlock / 4];
  uint32_t places = 0;
  for (int at = 0; at < size; at += 32) {
    const __m256i x = load<__m256i>(block.values[row] + at);
    const __m256i pairs = _mm256_abs_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), x));
    const __m256i seconds = x & _mm256_cmpgt_epi16(pairs, _mm256_set1_epi16(128)) & _mm256_set1_epi16(-256);
    store(block.values[row] + at, x ^ seconds);
    store(taken + at / 4, seconds);
    places |= uint32_t(255 ^ _mm256_movemask_ps((__m256)_mm256_cmpeq_epi32(seconds, __m256i{}))) << at / 4;
  }
  Remainder* next = block.remainders + block.remainder_count;
  for (; places; places &= places - 1) {
    const int place = __builtin_ctz(places);
    *next++ = {taken[place], uint16_t(place * 4 * kPanel), uint16_t(row)};
  }
  block.remainder_count = next - block.remainders;
#endif
}

// Rounds `size` inputs, padded to kSize. Half a block of zeros would make the two rotated halves alike, in the
// weights too. So with kSize half a block, that half is kept alone and counts twice.
template <int kSize>
INLINE void round_row(const float* x, const float* center, const float* gain, int64_t size, RoundedBlock& block, int row) {
  constexpr int kCount = kSize / kLanes;
  Floats smoothed[kCount], reach = splat(1e-30f);
  UNROLL for (int v = 0; v < kCount; ++v) {
    int64_t at = min(v * kLanes, size), count = size - at;
    smoothed[v] = (load(x + at, count) - load(center + at, count)) * load(gain + at, count);
  }
  rotate(smoothed);
  UNROLL for (int v = 0; v < kCount; ++v) reach = max(abs(smoothed[v]), reach);
  const float most = largest(reach), inverse = 127 / most;
  Bits sum = {};
  UNROLL for (int v = 0; v < kCount; v += 4) {
    Ints rounded[4];
    UNROLL for (int i = 0; i < 4; ++i) sum += (Bits)(rounded[i] = nearest(smoothed[v + i] * inverse));
    store(block.values[row] + v * kLanes, to_bytes(rounded));
  }
  if constexpr (kSaturates) take_out_remainders(block, row, kSize);

  // The first element is the sum of them all, so this is NaN if any input is not finite.
  const float invalid = smoothed[0][0] * 0;
  // Without its last two bits, the scale times kMagic is exact.
  const float exact_scale = most * (1.f / 127) * (kBlock / kSize) + invalid;
  const float scale = ((Floats)(((Bits)splat(exact_scale) + 2) & ~3u))[0];
  const float excess = kSeesOffset && invalid == 0 ? 128 * total(__builtin_convertvector((Ints)sum, Floats)) : 0;
  block.rows[row] = {kMagicBits - int32_t(excess), scale, -kMagic * scale};
}

// [groups, blocks], in memory that lasts for this product.
const RoundedBlock* round_rows(const Product& p, const Smoothing& smoothing, const Workers& workers) {
  const int64_t blocks = ceil_div(p.inputs, kBlock), groups = ceil_div(p.rows, kGroup);
  auto* rounded = static_cast<RoundedBlock*>(workers.scratch(groups * blocks * sizeof(RoundedBlock), Workers::kForAllTasks));
  parallel(workers, groups, p.rows * p.inputs, [&](int64_t group) {
    for (int64_t block = 0; block < blocks; ++block) rounded[group * blocks + block].remainder_count = 0;
    for (int row = 0; row < min(kGroup, p.rows - group * kGroup); ++row)
      for (int64_t at = 0; at < p.inputs; at += kBlock) {
        const float *x = p.x + (group * kGroup + row) * p.inputs + at, *center = smoothing.center + at, *gain = smoothing.gain + at;
        UNROLL for (int line = 0; line < kBlock; line += 16) __builtin_prefetch(x + 4 * kBlock + line);
        RoundedBlock& to = rounded[group * blocks + at / kBlock];
        const int64_t left = p.inputs - at;
        if (left >= kBlock) round_row<kBlock>(x, center, gain, kBlock, to, row);
        else if (left > kHalf) round_row<kBlock>(x, center, gain, left, to, row);
        else if (left == kHalf) round_row<kHalf>(x, center, gain, kHalf, to, row);
        else round_row<kHalf>(x, center, gain, left, to, row);
      }
  });
  return rounded;
}

}  // namespace
}  // namespace jaxformers
