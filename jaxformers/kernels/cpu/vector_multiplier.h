// Multiplying a block of rounded rows by a block of weights, in vector registers.
#pragma once

#include "quantized_product.h"

namespace jaxformers {
namespace {

// Adds the products of 16 inputs, from `at` on. `weights` are theirs.
template <int kRows>
INLINE void add_sixteen(const RoundedBlock& x, int row, int64_t at, const uint8_t* weights, Ints (&dots)[kRows][kTileVectors]) {
  auto weights_of = [&](int k, int v) INLINED { return in_register(load<Ints>(weights + k * kPanel + v * sizeof(Ints))); };
  const int8_t* inputs = x.values[row] + at;
#if defined(SUMS_IN_16_BITS)
  const int16_t* steps = x.steps[row] + (at >> 2);
  UNROLL for (int k = 0; k < 8; k += 4) {
    Ints w[kTileVectors], far_w[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) w[v] = weights_of(k, v), far_w[v] = weights_of(k + 8, v);
    UNROLL for (int r = 0; r < kRows; ++r) dot8(dots[r], w, far_w, inputs + r * kBlock + k, steps + r * (kBlock / 4) + k / 2);
  }
#else
  UNROLL for (int k = 0; k < 16; k += 4) {
    Ints w[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) w[v] = weights_of(k, v);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Ints four = load<int32_t>(inputs + r * kBlock + k) + Ints{};
      UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v] = dot4(dots[r][v], w[v], four);
    }
  }
#endif
}

struct VectorMultiplier {
  static int64_t passes(int64_t rows) { return ceil_div(rows, kTileRows) * (kPanel / (kTileVectors * kLanes)); }

  __attribute__((noinline)) static void add_block(const RoundedBlock& __restrict x, int rows, WeightBlock w, int size,
                                                  Prefetcher& shared, float (*__restrict sums)[kPanel]) {
    Prefetcher prefetcher = shared;  // A copy stays in registers.
    for (int row = 0; row < rows; row += kTileRows)
      with_constant<kTileRows>(rows - row, [&](auto count) INLINED {
        for (int column = 0; column < kPanel; column += kTileVectors * kLanes) {
          Ints dots[count.value][kTileVectors];
          UNROLL for (int r = 0; r < count.value; ++r)
            UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v] = x.rows[row + r].start + Ints{};
          int64_t at = 0;
          do {
            prefetcher.some();
            add_sixteen(x, row, at, w.values + at * kPanel + 4 * column, dots);
          } while ((at += 16) < size);
          UNROLL for (int r = 0; r < count.value; ++r)
            UNROLL for (int v = 0; v < kTileVectors; ++v)
              add_scaled(x.rows[row + r], dots[r][v], w.scales + column + v * kLanes, sums[row + r] + column + v * kLanes);
        }
      });
    shared = prefetcher;
  }
};

}  // namespace
}  // namespace jaxformers
