// The product with float weights, read once as they lie: no packed or widened copy is ever made.
#pragma once

#include "activations.h"
#include "split.h"

namespace jaxformers {
namespace {

constexpr int kFloatRows = 3, kFloatColumns = kRegisters / 4;
constexpr int64_t kStretch = 1024;  // The inputs taken at once, so that a tile's weights stay in the first cache.

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

INLINE Floats widen(const float* w, int64_t count) { return load(w, count); }
INLINE Floats widen(const Bfloat16* w, int64_t count) { return from_bfloat16(load<Halves>(w, count)); }
INLINE Floats widen(const Float16* w, int64_t count) { return from_float16(load<Halves>(w, count)); }

// Adds to kRows by kFloatColumns outputs their dot products over `size` inputs.
template <int kRows, typename Weight>
INLINE void float_tile(const Product& p, const Weight* const (&w)[kFloatColumns], int64_t row, int64_t column,
                       int64_t start, int64_t size, uintptr_t ahead, int64_t step) {
  const float* x = p.x + row * p.inputs + start;
  constexpr int kFetchedBytes = kFloatColumns * kLanes * sizeof(Weight) / (kRows < kFloatRows ? 1 : 2);
  Floats dots[kRows][kFloatColumns] = {};
  each_vector(size, [&](int64_t at, int64_t count) INLINED {
    Floats inputs[kRows];
    UNROLL for (int r = 0; r < kRows; ++r) inputs[r] = load(x + r * p.inputs + at, count);
    UNROLL for (int line = 0; line < kFetchedBytes; line += 64) __builtin_prefetch((void*)(ahead + line), 0, 2);
    ahead += step;
    UNROLL for (int c = 0; c < kFloatColumns; ++c) {
      Floats weights = in_register(widen(w[c] + start + at, count));
      UNROLL for (int r = 0; r < kRows; ++r) dots[r][c] += inputs[r] * weights;
    }
  });
  UNROLL for (int r = 0; r < kRows; ++r)
    UNROLL for (int c = 0; c < kFloatColumns; c += 4) {
      const int64_t count = p.outputs - column - c;
      if (count <= 0) continue;
      float* out = p.out + (row + r) * p.outputs + column + c;
      Four sums = sum4(dots[r][c], dots[r][c + 1], dots[r][c + 2], dots[r][c + 3]);
      store(out, start ? load<Four>(out, count) + sums : sums, count);
    }
}

template <typename Weight>
void float_product_of(const Product& p, const Weight* weight, const Workers& workers) {
  const Split split(p, ceil_div(p.outputs, kPanel), kFloatRows, p.inputs * sizeof(float), workers);
  const int64_t stretch = ceil_div(ceil_div(p.inputs, ceil_div(p.inputs, kStretch)), kLanes) * kLanes;
  parallel(workers, split.tasks(), p.rows * p.inputs * p.outputs, [&](int64_t task) {
    const Share share = split.share(task);
    const int64_t first = share.panel * kPanel, end = min(share.panel_end * kPanel, p.outputs);
    // The tiles of some columns fetch the next columns' weights between them.
    const int64_t step = ceil_div(kFloatColumns * kLanes * sizeof(Weight), ceil_div(share.row_end - share.row, kFloatRows));
    for (int64_t column = first; column < end; column += kFloatColumns) {
      const Weight* w[kFloatColumns];  // Past the last column, the last is read again.
      for (int c = 0; c < kFloatColumns; ++c) w[c] = weight + min(column + c, p.outputs - 1) * p.inputs;
      uintptr_t ahead = (uintptr_t)w[0] + kFloatColumns * p.inputs * sizeof(Weight);
      for (int64_t start = 0; start < p.inputs; start += stretch)
        for (int64_t row = share.row; row < share.row_end; row += kFloatRows, ahead += step * (stretch / kLanes))
          with_constant<kFloatRows>(share.row_end - row, [&](auto rows) {
            float_tile<rows.value>(p, w, row, column, start, min(stretch, p.inputs - start), ahead, step);
          });
    }
    for (int64_t row = share.row; row < share.row_end; ++row)
      finish(p, p.out + row * p.outputs + first, row, first, end - first);
  });
}

void float_product(const Product& p, const void* weight, FloatType type, const Workers& workers) {
  switch (type) {
    case FloatType::kFloat32: return float_product_of(p, static_cast<const float*>(weight), workers);
    case FloatType::kBfloat16: return float_product_of(p, static_cast<const Bfloat16*>(weight), workers);
    case FloatType::kFloat16: return float_product_of(p, static_cast<const Float16*>(weight), workers);
  }
}

}  // namespace
}  // namespace jaxformers
