// The int8 and int4 products. A block of int4 weights is unpacked to bytes, and from there on the two are one.
#pragma once

#include "activations.h"
#include "rounding.h"
#include "split.h"

namespace jaxformers {
namespace {

// Asks for a matrix's bytes ahead of their use, a few lines at a time, so that memory and arithmetic overlap.
class Prefetcher {
 public:
  // Of each `panel_bytes`, only the first `used_bytes` are ever read.
  Prefetcher(const uint8_t* panel, int64_t used_bytes, int64_t panel_bytes, int64_t lead, int64_t step)
      : used_bytes_(used_bytes), panel_bytes_(panel_bytes), step_(step) {
    const uintptr_t start = (uintptr_t)panel + lead / used_bytes * panel_bytes;
    at_ = start + lead % used_bytes, end_ = start + used_bytes;
  }

  INLINED void allow(int64_t bytes) { allowed_ += bytes; }

  INLINED void some() {
    if (allowed_ <= 0) return;
    for (const uintptr_t stop = at_ + step_; at_ < stop; at_ += 128) {
      __builtin_prefetch((void*)at_, 0, 2);
      __builtin_prefetch((void*)(at_ + 64), 0, 2);
    }
    allowed_ -= step_;
    if (at_ >= end_) at_ += panel_bytes_ - used_bytes_, end_ += panel_bytes_;
  }

 private:
  uintptr_t at_, end_;
  int64_t used_bytes_, panel_bytes_, step_, allowed_ = 0;
};

// One block of one panel, as the tiles read it.
struct WeightBlock {
  const uint8_t* values;
  const float* scales;
};

struct alignas(64) Unpacked {
  uint8_t values[kBlock * kPanel];
  float scales[kPanel];
};

constexpr int64_t kHalfBytes = kHalf * kPanel;

INLINE int64_t stored_bytes(const Int8Matrix&, int64_t halves) { return ceil_div(halves, 2) * 2 * kHalfBytes; }
INLINE int64_t stored_bytes(const Int4Matrix&, int64_t halves) { return halves * kHalfBytes / 2; }

INLINE WeightBlock read_block(const Int8Matrix& w, const uint8_t* values, int64_t index, int, Unpacked&, Prefetcher&) {
  return {values, w.scales + index * kPanel};
}

INLINE WeightBlock read_block(const Int4Matrix& w, const uint8_t* values, int64_t index, int size, Unpacked& room,
                              Prefetcher& prefetcher) {
  constexpr int64_t kPacked = kHalfBytes / 2;
  const Bits levels = in_each_part(kInt4Levels);
  for (uint8_t* to = room.values; to < room.values + size * kPanel; to += kHalfBytes, values += kPacked)
    for (int64_t at = 0; at < kPacked; at += 512) {
      prefetcher.some();
      UNROLL for (int64_t v = at; v < at + 512; v += sizeof(Bits)) {
        const Bits codes = load<Bits>(values + v);
        store(to + v, look_up(levels, codes & 0x0f0f0f0fu));
        store(to + kPacked + v, look_up(levels, codes >> 4 & 0x0f0f0f0fu));
      }
    }
  UNROLL for (int at = 0; at < kPanel; at += kLanes)
    store(room.scales + at, from_bfloat16(load<Halves>(w.scales + index * kPanel + at)));
  return {room.values, room.scales};
}

// Multiplies kRows rows by kTileVectors vectors of outputs, over one block. `take(row, column, sums)` gets each vector.
template <int kRows, typename Take>
INLINE void block_tile(const RoundedBlock& x, int row, const uint8_t* weights, int column, int size,
                       Prefetcher& prefetcher, Take take) {
  Ints dots[kRows][kTileVectors];
  UNROLL for (int r = 0; r < kRows; ++r)
    UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v] = x.rows[row + r].start + Ints{};
  weights += 4 * column;
  const int8_t *inputs = x.values[row], *end = inputs + size;
  do {
    prefetcher.some();
    UNROLL for (int k = 0; k < 16; k += 4) {
      Ints w[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) w[v] = in_register(load<Ints>(weights + k * kPanel + v * sizeof(Ints)));
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints four = load<int32_t>(inputs + r * kBlock + k) + Ints{};
        UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v] = dot4(dots[r][v], w[v], four);
      }
    }
    weights += 16 * kPanel;
  } while ((inputs += 16) < end);
  UNROLL for (int r = 0; r < kRows; ++r)
    UNROLL for (int v = 0; v < kTileVectors; ++v) take(row + r, column + v * kLanes, dots[r][v]);
}

// Adds one block's products to the sums of a group of rows.
__attribute__((noinline)) void add_block(const RoundedBlock& __restrict x, int rows, WeightBlock w, int size, Prefetcher& shared,
                                         float (*__restrict sums)[kPanel]) {
  Prefetcher prefetcher = shared;  // A copy stays in registers.
  alignas(64) int32_t unfinished[kSaturates ? kGroup : 1][kPanel];
  auto add = [&](int row, int column, Ints dots) INLINED {
    const Floats product = multiply_add((Floats)dots, splat(x.rows[row].scale), splat(x.rows[row].shift));
    store(sums[row] + column, load(sums[row] + column) + product * load(w.scales + column));
  };
  auto take = [&](int row, int column, Ints dots) INLINED {
    if constexpr (kSaturates) store(unfinished[row] + column, dots);
    else add(row, column, dots);
  };
  for (int row = 0; row < rows; row += kTileRows)
    with_constant<kTileRows>(rows - row, [&](auto count) INLINED {
      for (int column = 0; column < kPanel; column += kTileVectors * kLanes)
        block_tile<count.value>(x, row, w.values, column, size, prefetcher, take);
    });
  shared = prefetcher;

  if constexpr (kSaturates) {
    for (const Remainder* left = x.remainders; left < x.remainders + x.remainder_count; ++left) {
      const Ints four = left->four + Ints{};
      const uint8_t* weights = w.values + left->weights_at;
      int32_t* dots = unfinished[left->row];
      UNROLL for (int at = 0; at < kPanel; at += kLanes)
        store(dots + at, dot4(load<Ints>(dots + at), load<Ints>(weights + 4 * at), four));
    }
    for (int row = 0; row < rows; ++row)
      UNROLL for (int at = 0; at < kPanel; at += kLanes) add(row, at, load<Ints>(unfinished[row] + at));
  }
}

template <typename Matrix>
void quantized_product(const Product& p, const Matrix& w, const Workers& workers) {
  const RoundedBlock* x = round_rows(p, w.smoothing, workers);
  const int64_t blocks = ceil_div(p.inputs, kBlock), halves = ceil_div(p.inputs, kHalf);
  const int64_t block_bytes = stored_bytes(w, 2), panel_bytes = stored_bytes(w, halves), used_bytes = halves * block_bytes / 2;
  const Split split(p, ceil_div(p.outputs, kPanel), kGroup, blocks * kBlock, workers);

  parallel(workers, split.tasks(), p.rows * p.inputs * p.outputs, [&](int64_t task) {
    const Share share = split.share(task);
    const int64_t groups = ceil_div(share.row_end - share.row, kGroup);
    // Each tile asks eight times, and so does unpacking. Several groups fetch the next panel between them.
    const int64_t tiles = ceil_div(share.row_end - share.row, kTileRows) * (kPanel / (kTileVectors * kLanes));
    const int64_t passes = tiles + (block_bytes < kBlock * kPanel);
    Prefetcher prefetcher(w.values + share.panel * panel_bytes, used_bytes, panel_bytes, groups > 1 ? used_bytes : 4096,
                          ceil_div(block_bytes, 8 * passes * 128) * 128);
    Unpacked room;
    alignas(64) float sums[kGroup][kPanel];
    for (int64_t panel = share.panel; panel < share.panel_end; ++panel)
      for (int64_t row = share.row; row < share.row_end; row += kGroup) {
        const int64_t column = panel * kPanel, width = min(kPanel, p.outputs - column);
        const int rows = min(kGroup, share.row_end - row);
        UNROLL for (int at = 0; at < kPanel; at += kLanes) {
          const Floats offset = load(w.smoothing.offset + column + min(at, width), max(width - at, 0));
          for (int r = 0; r < rows; ++r) store(sums[r] + at, offset);
        }
        for (int64_t block = 0; block < blocks; ++block) {
          // Or the stores at the end would wait for memory.
          for (int r = block; r < rows; r += blocks)
            UNROLL for (int at = 0; at < kPanel; at += 16) __builtin_prefetch(p.out + (row + r) * p.outputs + column + at, 1, 2);
          for (int r = block; p.residual && r < rows; r += blocks)
            UNROLL for (int at = 0; at < kPanel; at += 16) __builtin_prefetch(p.residual + (row + r) * p.outputs + column + at, 0, 2);
          const int size = 2 * block + 1 < halves ? kBlock : kHalf;
          prefetcher.allow(block_bytes * size / kBlock / groups);
          const uint8_t* values = w.values + panel * panel_bytes + block * block_bytes;
          const WeightBlock weights = read_block(w, values, panel * blocks + block, size, room, prefetcher);
          add_block(x[row / kGroup * blocks + block], rows, weights, size, prefetcher, sums);
        }
        finish(p, sums[0], kPanel, row, rows, column, width);
      }
  });
}

}  // namespace
}  // namespace jaxformers
