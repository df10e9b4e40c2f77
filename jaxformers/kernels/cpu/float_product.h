// The product with float weights, read as they lie: no packed or widened copy of a matrix is ever kept.
#pragma once

#include "activations.h"
#include "split.h"

namespace jaxformers {
namespace {

constexpr int kFloatRows = 3, kFloatColumns = kRegisters / 4;

// How many inputs to take at once, up to `most`, so that what a tile reads stays in the caches.
INLINE int64_t even_stretch(int64_t inputs, int64_t most) {
  return ceil_div(ceil_div(inputs, ceil_div(inputs, most)), kLanes) * kLanes;
}

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

INLINE Floats widen(const float* w, int64_t count) { return load(w, count); }
INLINE Floats widen(const Bfloat16* w, int64_t count) { return from_bfloat16(load<Halves>(w, count)); }
INLINE Floats widen(const Float16* w, int64_t count) { return from_float16(load<Halves>(w, count)); }

// One vector's products, for the rows of `x` and the columns of `w`.
template <int kRows, int kColumns, typename Weight>
INLINE void add_dots(const float* x, int64_t row_size, const Weight* const (&w)[kColumns], int64_t at, int64_t count,
                     Floats (&dots)[kRows][kColumns]) {
  Floats inputs[kRows];
  UNROLL for (int r = 0; r < kRows; ++r) inputs[r] = load(x + r * row_size + at, count);
  UNROLL for (int c = 0; c < kColumns; ++c) {
    const Floats weights = in_register(widen(w[c] + at, count));
    UNROLL for (int r = 0; r < kRows; ++r) dots[r][c] += inputs[r] * weights;
  }
}

// Adds to kRows by kFloatColumns outputs their dot products over `size` inputs.
template <int kRows, typename Weight>
INLINE void float_tile(const Product& p, const Weight* const (&w)[kFloatColumns], int64_t row, int64_t column,
                       int64_t start, int64_t size, uintptr_t ahead, int64_t step) {
  constexpr int kFetchedBytes = kFloatColumns * kLanes * sizeof(Weight) / (kRows < kFloatRows ? 1 : 2);
  Floats dots[kRows][kFloatColumns] = {};
  each_vector(size, [&](int64_t at, int64_t count) INLINED {
    UNROLL for (int line = 0; line < kFetchedBytes; line += 64) __builtin_prefetch((void*)(ahead + line), 0, 2);
    ahead += step;
    add_dots(p.x + row * p.inputs, p.inputs, w, start + at, count, dots);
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

// For one tile's rows. Its four columns each come from another quarter of a task's outputs, so the processor's own prefetcher
// follows four long streams. On a Zen 3 and a Zen 5, that reads a fifth faster.
template <int kRows, typename Weight>
void product_in_streams(const Product& p, const Weight* weight, int64_t first, int64_t end, int64_t stretch) {
  const int64_t quarter = ceil_div(end - first, 4);
  for (int64_t column = first; column < first + quarter; ++column) {
    const Weight* w[4];
    UNROLL for (int c = 0; c < 4; ++c) w[c] = weight + min(column + c * quarter, end - 1) * p.inputs;
    Four sums[kRows] = {};
    for (int64_t start = 0; start < p.inputs; start += stretch) {
      Floats dots[kRows][4] = {};
      each_vector(min(stretch, p.inputs - start),
                  [&](int64_t at, int64_t count) INLINED { add_dots(p.x, p.inputs, w, start + at, count, dots); });
      UNROLL for (int r = 0; r < kRows; ++r) sums[r] += sum4(dots[r][0], dots[r][1], dots[r][2], dots[r][3]);
    }
    for (int r = 0; r < kRows; ++r)
      for (int c = 0; c < 4 && column + c * quarter < end; ++c) p.out[r * p.outputs + column + c * quarter] = sums[r][c];
  }
}

// For few rows, where memory sets the speed: dot products straight from the matrix.
template <typename Weight>
void few_rows_product(const Product& p, const Weight* weight, const Workers& workers) {
  const Split split(p, ceil_div(p.outputs, kPanel), kFloatRows, p.inputs * sizeof(float), workers);
  const int64_t stretch = even_stretch(p.inputs, 1024);
  parallel(workers, split.tasks(), p.rows * p.inputs * p.outputs, [&](int64_t task) {
    const Share share = split.share(task);
    const int64_t first = share.panel * kPanel, end = min(share.panel_end * kPanel, p.outputs);
    // The tiles of some columns fetch the next columns' weights between them.
    const int64_t step = ceil_div(kFloatColumns * kLanes * sizeof(Weight), ceil_div(share.row_end - share.row, kFloatRows));
    const bool in_streams = p.rows <= kFloatRows;
    if (in_streams) with_constant<kFloatRows>(p.rows, [&](auto rows) { product_in_streams<rows.value>(p, weight, first, end, stretch); });
    for (int64_t column = first; !in_streams && column < end; column += kFloatColumns) {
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
      finish(p, p.out + row * p.outputs + first, 0, row, 1, first, end - first);
  });
}

// Six rows fill AVX2's registers with sums. With fewer, each multiplication waits for the one before.
constexpr int kStripRows = 6, kStrip = kTileVectors * kLanes;

// Adds to kRows by kStrip outputs their products over `size` inputs, whose weights are in `strip`.
// Meanwhile it asks for the same stretch of `lines` rows of the matrix, from `ahead` on. Asked for at once, they would stall it.
template <int kRows, typename Weight>
INLINE void strip_tile(const Product& p, const float* strip, int64_t row, int64_t column, int64_t start, int64_t size,
                       const Weight* ahead, int64_t lines) {
  constexpr int64_t kLine = 64 / sizeof(Weight);
  const float* x = p.x + row * p.inputs + start;
  const int64_t width = min(kStrip, p.outputs - column);
  Floats sums[kRows][kTileVectors] = {};
  UNROLL for (int r = 0; r < kRows; ++r)
    for (int64_t at = 0; at < width; at += 16) __builtin_prefetch(p.out + (row + r) * p.outputs + column + at, 1);
  for (int64_t k = 0; k < size;) {
    for (int64_t i = 0; i < lines; ++i) __builtin_prefetch((void*)((uintptr_t)ahead + (i * p.inputs + k) * sizeof(Weight)), 0, 2);
    const int64_t stop = min(k + kLine, size);
    _Pragma("GCC unroll 2") for (; k < stop; ++k, strip += kStrip) {
      Floats weights[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) weights[v] = in_register(load(strip + v * kLanes));
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats input = splat(x[r * p.inputs + k]);
        UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] += input * weights[v];
      }
    }
  }
  alignas(64) float spilled[kRows][kStrip];
  UNROLL for (int r = 0; r < kRows; ++r)
    UNROLL for (int v = 0; v < kTileVectors; ++v) store(&spilled[r][v * kLanes], sums[r][v]);
  for (int r = 0; r < kRows; ++r) {
    float* out = p.out + (row + r) * p.outputs + column;
    each_vector(width, [&](int64_t at, int64_t count) INLINED {
      store(out + at, load(spilled[r] + at) + (start ? load(out + at, count) : Floats{}), count);
    });
    if (start + size == p.inputs) finish(p, out, 0, row + r, 1, column, width);
  }
}

// For many rows, where arithmetic sets the speed: each strip of weights is turned once for a band of rows.
template <typename Weight>
void many_rows_product(const Product& p, const Weight* weight, const Workers& workers) {
  const int64_t stretch = even_stretch(p.inputs, 768);
  const Split split(p, ceil_div(p.outputs, kPanel), kStripRows, stretch * sizeof(float) / 2, workers);
  parallel(workers, split.tasks(), p.rows * p.inputs * p.outputs, [&](int64_t task) {
    const Share share = split.share(task);
    const int64_t first = share.panel * kPanel, end = min(share.panel_end * kPanel, p.outputs);
    const int64_t tiles = ceil_div(share.row_end - share.row, kStripRows);
    auto weights_at = [&](int64_t column, int64_t start) { return weight + min(column, p.outputs - 1) * p.inputs + start; };
    float* strip = static_cast<float*>(workers.scratch(stretch * kStrip * sizeof(float)));
    for (int64_t start = 0; start < p.inputs; start += stretch)
      for (int64_t column = first; column < end; column += kStrip) {
        const int64_t size = min(stretch, p.inputs - start);
        for (int v = 0; v < kStrip; v += kLanes) {
          const Weight* lines[kLanes];
          UNROLL for (int i = 0; i < kLanes; ++i) lines[i] = weights_at(column + v + i, start);
          each_vector(size, [&](int64_t at, int64_t count) INLINED {
            Floats square[kLanes];
            UNROLL for (int i = 0; i < kLanes; ++i) square[i] = widen(lines[i] + at, count);
            transpose(square);
            UNROLL for (int i = 0; i < kLanes; ++i) store(strip + (at + i) * kStrip + v, square[i]);
          });
        }
        const bool wraps = column + kStrip >= end;
        for (int64_t tile = 0, row = share.row; tile < tiles; ++tile, row += kStripRows) {
          // The tiles of one strip fetch the next between them.
          const int64_t line = tile * kStrip / tiles, lines = (tile + 1) * kStrip / tiles - line;
          const Weight* ahead = wraps ? weights_at(first + line, start + size) : weights_at(column + kStrip + line, start);
          with_constant<kStripRows>(share.row_end - row,
                                    [&](auto rows) { strip_tile<rows.value>(p, strip, row, column, start, size, ahead, lines); });
        }
      }
  });
}

template <typename Weight>
void float_product_of(const Product& p, const void* weight, const Workers& workers) {
  (p.rows <= 32 ? few_rows_product<Weight> : many_rows_product<Weight>)(p, static_cast<const Weight*>(weight), workers);
}

void float_product(const Product& p, const void* weight, FloatType type, const Workers& workers) {
  switch (type) {
    case FloatType::kFloat32: return float_product_of<float>(p, weight, workers);
    case FloatType::kBfloat16: return float_product_of<Bfloat16>(p, weight, workers);
    case FloatType::kFloat16: return float_product_of<Float16>(p, weight, workers);
  }
}

}  // namespace
}  // namespace jaxformers
