// Rounding a product's rows to bytes, with a scale for each block of inputs. quantized.py defines it.
#pragma once

#include "simd.h"

namespace jaxformers {
namespace {

constexpr int kVectors = kBlock / kLanes;
// So many rows pass over a block of weights while it is in the first cache.
#if defined(AMX)
constexpr int kGroup = 32;
#else
constexpr int kGroup = 24;
#endif

// One block of inputs, for a group of rows.
struct alignas(64) RoundedBlock {
  int8_t values[kGroup][kBlock];
#if defined(SUMS_IN_16_BITS)
  // What each set of four values counts for: those of each 16 inputs that begin at 0, 2, 4 and 6.
  int16_t steps[kGroup][kBlock / 4];
#endif
  // A row's integer sums begin at `start`. `dot_products` makes floats of them.
  struct Row {
    int32_t start;
    float scale, shift;
  } rows[kGroup];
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

// One block of one row, before it is rounded.
struct Rotated {
  Floats values[kVectors];
  float most, inverse;
#if defined(SUMS_IN_16_BITS)
  Floats reaches[kVectors / 4];
#endif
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

// The first element is the sum of them all, so this is NaN if any input is not finite, and otherwise 0.
INLINE float invalid_in(const Rotated& x) { return x.values[0][0] * 0; }

#if defined(SUMS_IN_16_BITS)

// AVX2 multiplies bytes into 16-bit sums, and widening those takes a second multiplication. So the inputs i, i + 1, i + 8
// and i + 9 form a set, whose products are added before they are widened. With stored weights of up to 255, that is exact
// while neither a set's positive values nor its negative ones add up to more than 128. Each set is therefore rounded in steps
// of its own size, a whole multiple of the block's scale, which the widening multiplies by at no cost.
constexpr float kSetSum = 126, kLargestStep = 256;  // Rounding can add 2 to a set's sum.

template <int kSize>
INLINE void measure(Rotated& x) {
  Floats most = splat(1e-30f);
  UNROLL for (int v = 0; v < kSize / kLanes; v += 4) {
    const Floats* four = x.values + v;
    const Floats sizes = _mm256_hadd_ps(abs(four[0]) + abs(four[1]), abs(four[2]) + abs(four[3]));
    // Twice the larger of the two sums.
    x.reaches[v / 4] = sizes + abs(_mm256_hadd_ps(four[0] + four[1], four[2] + four[3]));
    most = max(x.reaches[v / 4], most);
  }
  x.most = largest(most);
  x.inverse = kLargestStep / x.most;
}

template <int kSize>
INLINE void round_row(const Rotated& x, RoundedBlock& block, int row) {
  Bits sum = {};
  UNROLL for (int v = 0; v < kSize / kLanes; v += 4) {
    const Floats steps = max(_mm256_ceil_ps(x.reaches[v / 4] * x.inverse), splat(1));
    const Floats factors = x.inverse * (2 * kSetSum) / steps;
    const Floats halves[2] = {_mm256_unpacklo_ps(factors, factors), _mm256_unpackhi_ps(factors, factors)};
    Ints rounded[4];
    UNROLL for (int i = 0; i < 4; ++i) rounded[i] = nearest(x.values[v + i] * halves[i / 2]);
    store(block.values[row] + v * kLanes, to_bytes(rounded));
    const __m256i whole = (__m256i)nearest(steps);
    const __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    store(block.steps[row] + v * kLanes / 4, _mm_shuffle_epi32(narrow, 0xd8));
    const Bits firsts = (Bits)rounded[0] + (Bits)rounded[1], seconds = (Bits)rounded[2] + (Bits)rounded[3];
    sum += (Bits)_mm256_madd_epi16(_mm256_hadd_epi32((__m256i)firsts, (__m256i)seconds), whole);
  }
  const float invalid = invalid_in(x), scale = x.most * (1 / (2 * kSetSum * kLargestStep)) * (kBlock / kSize) + invalid;
  block.rows[row] = {invalid == 0 ? -128 * int32_t(total(__builtin_convertvector((Ints)sum, Floats))) : 0, scale, 0};
}

INLINE Floats dot_products(const RoundedBlock::Row& row, Ints sums) { return __builtin_convertvector(sums, Floats) * row.scale; }

#else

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
  const float invalid = invalid_in(x);
  // Without its last two bits, the scale times kMagic is exact.
  const float exact_scale = x.most * (1.f / 127) * (kBlock / kSize) + invalid;
  const float scale = ((Floats)(((Bits)splat(exact_scale) + 2) & ~3u))[0];
  const float excess = kSeesOffset && invalid == 0 ? 128 * total(__builtin_convertvector((Ints)sum, Floats)) : 0;
  block.rows[row] = {kMagicBits - int32_t(excess), scale, -kMagic * scale};
}

INLINE Floats dot_products(const RoundedBlock::Row& row, Ints sums) { return multiply_add((Floats)sums, splat(row.scale), splat(row.shift)); }

#endif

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
