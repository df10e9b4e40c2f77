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

// One block of one row, before it is rounded.
struct Rotated {
  Floats values[kVectors];
  float most, inverse;
};

// Takes `size` inputs, padded to kSize. Half a block of zeros would make the two rotated halves alike, in the
// weights too. So with kSize half a block, that half is kept alone and counts twice.
template <int kSize>
INLINE void smooth_and_rotate(const float* x, const float* center, const float* gain, int64_t size, Rotated& to) {
  constexpr int kCount = kSize / kLanes;
  Floats smoothed[kCount];
  UNROLL for (int v = 0; v < kCount; ++v) {
    int64_t at = min(v * kLanes, size), count = size - at;
    smoothed[v] = (load(x + at, count) - load(center + at, count)) * load(gain + at, count);
  }
  rotate(smoothed);
  UNROLL for (int v = 0; v < kCount; ++v) to.values[v] = smoothed[v];
}

template <int kSize>
INLINE void measure(Rotated& x) {
  Floats reach[4] = {splat(1e-30f), splat(1e-30f), splat(1e-30f), splat(1e-30f)};
  UNROLL for (int v = 0; v < kSize / kLanes; ++v) reach[v % 4] = max(abs(x.values[v]), reach[v % 4]);
  x.most = largest(max(max(reach[0], reach[1]), max(reach[2], reach[3])));
  x.inverse = 127 / x.most;
}

template <int kSize>
INLINE void round_row(const Rotated& x, RoundedBlock& block, int row) {
  Bits sum = {};
  UNROLL for (int v = 0; v < kSize / kLanes; v += 4) {
    Ints rounded[4];
    UNROLL for (int i = 0; i < 4; ++i) sum += (Bits)(rounded[i] = nearest(x.values[v + i] * x.inverse));
    store(block.values[row] + v * kLanes, to_bytes(rounded));
  }
  if constexpr (kSaturates) take_out_remainders(block, row, kSize);

  // The first element is the sum of them all, so this is NaN if any input is not finite.
  const float invalid = x.values[0][0] * 0;
  // Without its last two bits, the scale times kMagic is exact.
  const float exact_scale = x.most * (1.f / 127) * (kBlock / kSize) + invalid;
  const float scale = ((Floats)(((Bits)splat(exact_scale) + 2) & ~3u))[0];
  const float excess = kSeesOffset && invalid == 0 ? 128 * total(__builtin_convertvector((Ints)sum, Floats)) : 0;
  block.rows[row] = {kMagicBits - int32_t(excess), scale, -kMagic * scale};
}

// One block of some rows. Each step is a long chain of dependent instructions, so it is done for all rows before the
// next: short loops overlap in the processor.
template <int kSize>
INLINE void round_block(const Product& p, const Smoothing& smoothing, int64_t first, int rows, int64_t at, int64_t size,
                        RoundedBlock& block) {
  Rotated rotated[kGroup];
  for (int row = 0; row < rows; ++row)
    smooth_and_rotate<kSize>(p.x + (first + row) * p.inputs + at, smoothing.center + at, smoothing.gain + at, size, rotated[row]);
  // The next block of these rows, or the first of the next group.
  const float* next = p.x + first * p.inputs + (at + kBlock < p.inputs ? at + kBlock : kGroup * p.inputs);
  auto fetch = [&](int row, int half) INLINED {
    UNROLL for (int line = 0; line < kHalf; line += 16) __builtin_prefetch(next + row * p.inputs + half * kHalf + line, 0, 2);
  };
  for (int row = 0; row < rows; ++row) fetch(row, 0), measure<kSize>(rotated[row]);
  block.remainder_count = 0;
  for (int row = 0; row < rows; ++row) fetch(row, 1), round_row<kSize>(rotated[row], block, row);
}

// [groups, blocks], in memory that lasts for this product.
const RoundedBlock* round_rows(const Product& p, const Smoothing& smoothing, const Workers& workers) {
  const int64_t blocks = ceil_div(p.inputs, kBlock), groups = ceil_div(p.rows, kGroup);
  auto* rounded = static_cast<RoundedBlock*>(workers.scratch(groups * blocks * sizeof(RoundedBlock), Workers::kForAllTasks));
  parallel(workers, groups * blocks, 4 * p.rows * p.inputs, [&](int64_t task) {
    const int64_t first = task / blocks * kGroup, at = task % blocks * kBlock, left = p.inputs - at;
    const int rows = min(kGroup, p.rows - first);
    if (left >= kBlock) round_block<kBlock>(p, smoothing, first, rows, at, kBlock, rounded[task]);
    else if (left > kHalf) round_block<kBlock>(p, smoothing, first, rows, at, left, rounded[task]);
    else if (left == kHalf) round_block<kHalf>(p, smoothing, first, rows, at, kHalf, rounded[task]);
    else round_block<kHalf>(p, smoothing, first, rows, at, left, rounded[task]);
  });
  return rounded;
}

}  // namespace
}  // namespace jaxformers
