// The int8 product. Rows are quantized on the way in, with a scale for each block of inputs.
#pragma once

#include "activations.h"
#include "split.h"

namespace jaxformers {
namespace {

constexpr int kVectors = kBlock / kLanes;

struct QuantizedBlock {
  int8_t values[kBlock];
  float scale;
  int32_t excess;  // What the weights' offset of 128 adds to this block's sum, negated.
};

template <int kDistance>
INLINE Floats mix_lanes(Floats x) {
  x = x * (upper_lanes<kDistance>() ? splat(-1) : splat(1)) + partners<kDistance>(x);
  if constexpr (2 * kDistance < kLanes) return mix_lanes<2 * kDistance>(x);
  return x;
}

// The fast Walsh-Hadamard transform of one block.
INLINE void rotate(Floats (&x)[kVectors]) {
  UNROLL for (int v = 0; v < kVectors; ++v) x[v] = mix_lanes<1>(x[v]);
  UNROLL for (int distance = 1; distance < kVectors; distance *= 2)
    UNROLL for (int v = 0; v < kVectors; ++v)
      if (!(v & distance)) {
        const Floats low = x[v], high = x[v | distance];
        x[v] = low + high;
        x[v | distance] = low - high;
      }
}

INLINE void quantize(const float* x, const float* center, const float* gain, int64_t size, QuantizedBlock& block) {
  Floats smoothed[kVectors], reach = splat(1e-30f);
  UNROLL for (int v = 0; v < kVectors; ++v) {
    int64_t at = min(v * kLanes, size), count = size - at;
    smoothed[v] = (load(x + at, count) - load(center + at, count)) * load(gain + at, count);
  }
  rotate(smoothed);
  UNROLL for (int v = 0; v < kVectors; ++v) reach = max(abs(smoothed[v]), reach);
  const float most = largest(reach), inverse = 127 / most;
  Bits sum = {};
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Ints rounded = nearest(smoothed[v] * inverse);
    store(block.values + v * kLanes, to_bytes(rounded));
    sum += (Bits)rounded;
  }
  // The first element is the sum of them all, so this is NaN if any input is not finite.
  const float invalid = smoothed[0][0] * 0;
  block.scale = most * (1.f / 127) + invalid;
  const bool corrects = kSeesOffset && invalid == 0;
  block.excess = corrects ? static_cast<int32_t>(-128 * int64_t(total(__builtin_convertvector((Ints)sum, Floats)))) : 0;
}

// kRows rows by kTileVectors vectors of outputs, over all the inputs. `ahead` is memory to fetch meanwhile,
// `step` bytes of it for each group of four inputs.
template <int kRows>
INLINE void int8_tile(const Product& p, const Int8Matrix& w, const QuantizedBlock* x, int64_t blocks, int64_t row,
                      int64_t column, uintptr_t ahead, int64_t step) {
  constexpr int kWidth = kTileVectors * kLanes;
  const int64_t width = min(kWidth, p.outputs - column), first = column / kPanel * blocks;
  const uint8_t* values = w.values + first * kBlock * kPanel + column % kPanel * 4;
  const float* scales = w.scales + first * kPanel + column % kPanel;

  alignas(64) float sums[kRows][kWidth];
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    int64_t at = min(v * kLanes, width);
    Floats offset = load(w.offset + column + at, width - at);
    UNROLL for (int r = 0; r < kRows; ++r) store(&sums[r][v * kLanes], offset);
  }
  UNROLL for (int r = 0; r < kRows; ++r)  // Or the stores at the end would wait for memory.
    UNROLL for (int at = 0; at < kWidth; at += 16) __builtin_prefetch(p.out + (row + r) * p.outputs + column + at, 1, 2);
  for (int64_t block = 0; block < blocks; ++block, scales += kPanel, ++x) {
    Ints dots[kRows][kTileVectors];
    UNROLL for (int r = 0; r < kRows; ++r)
      UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v] = x[r * blocks].excess + Ints{};
    _Pragma("GCC unroll 1") for (int k = 0; k < kBlock; k += 4, values += 4 * kPanel, ahead += step) {
      Ints weights[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) weights[v] = load<Ints>(values + v * sizeof(Ints));
      UNROLL for (int line = 0; line < (kRows <= 2 ? 4 : 2); ++line) __builtin_prefetch((void*)(ahead + 64 * line), 0, 2);
      UNROLL for (int r = 0; r < kRows; ++r) {
        Ints four = load<int32_t>(x[r * blocks].values + k) + Ints{};
        UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v] = dot4(dots[r][v], weights[v], four);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r)
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        float* sum = &sums[r][v * kLanes];
        Floats scale = load(scales + v * kLanes) * x[r * blocks].scale;
        store(sum, load(sum) + __builtin_convertvector(dots[r][v], Floats) * scale);
      }
  }
  for (int r = 0; r < kRows; ++r) finish(p, sums[r], row + r, column, width);
}

void int8_product(const Product& p, const Int8Matrix& w, const Workers& workers) {
  const int64_t blocks = ceil_div(p.inputs, kBlock), panels = ceil_div(p.outputs, kPanel);
  auto* x = static_cast<QuantizedBlock*>(workers.scratch(p.rows * blocks * sizeof(QuantizedBlock), Workers::kForAllTasks));
  constexpr int64_t kQuantizeRows = 16;
  parallel(workers, ceil_div(p.rows, kQuantizeRows), p.rows * p.inputs, [&](int64_t task) {
    for (int64_t row = task * kQuantizeRows; row < min((task + 1) * kQuantizeRows, p.rows); ++row)
      for (int64_t block = 0, at = 0; block < blocks; ++block, at += kBlock) {
        const float* from = p.x + row * p.inputs + at;
        UNROLL for (int line = 0; line < kBlock; line += 16) __builtin_prefetch(from + 4 * kBlock + line);
        QuantizedBlock& to = x[row * blocks + block];
        if (p.inputs - at >= kBlock) quantize(from, w.center + at, w.gain + at, kBlock, to);
        else quantize(from, w.center + at, w.gain + at, p.inputs - at, to);
      }
  });

  const Split split(p, panels, kTileRows, blocks * sizeof(QuantizedBlock), workers);
  const int64_t panel_bytes = blocks * kBlock * kPanel;
  parallel(workers, split.tasks(), p.rows * p.inputs * p.outputs, [&](int64_t task) {
    const Share share = split.share(task);
    const int64_t tiles = ceil_div(share.row_end - share.row, kTileRows) * (kPanel / (kTileVectors * kLanes));
    for (int64_t panel = share.panel; panel < share.panel_end; ++panel) {
      // The tiles of one panel fetch the next between them. A lone tile fetches just ahead of itself.
      uintptr_t ahead = (uintptr_t)w.values + panel * panel_bytes + (tiles == 1 ? 4096 : panel_bytes);
      const int64_t step = ceil_div(4 * kPanel, tiles);
      for (int64_t row = share.row; row < share.row_end; row += kTileRows)
        for (int64_t column = panel * kPanel; column < min((panel + 1) * kPanel, p.outputs);
             column += kTileVectors * kLanes, ahead += step * blocks * kBlock / 4)
          with_constant<kTileRows>(share.row_end - row, [&](auto rows) {
            int8_tile<rows.value>(p, w, x + row * blocks, blocks, row, column, ahead, step);
          });
    }
  });
}

}  // namespace
}  // namespace jaxformers
