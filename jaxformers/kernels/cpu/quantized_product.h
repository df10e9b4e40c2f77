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

INLINE void add_scaled(const RoundedBlock::Row& row, Ints dots, const float* scales, float* sums) {
  store(sums, multiply_add(dot_products(row, dots), load(scales), load(sums)));
}

// A Multiplier lasts for one task. Its `add_block` adds one block's products to the sums of a group of rows. For the rows of
// a task it makes so many `passes` over the block, and calls `prefetcher.some()` eight times in each.
template <typename Multiplier, typename Matrix>
void quantized_product(const Product& p, const Matrix& w, const Workers& workers) {
  const RoundedBlock* x = round_rows(p, w.smoothing, workers);
  const int64_t blocks = ceil_div(p.inputs, kBlock), halves = ceil_div(p.inputs, kHalf);
  const int64_t block_bytes = stored_bytes(w, 2), panel_bytes = stored_bytes(w, halves), used_bytes = halves * block_bytes / 2;
  const Split split(p, ceil_div(p.outputs, kPanel), kGroup, blocks * kBlock, workers);

  parallel(workers, split.tasks(), p.rows * p.inputs * p.outputs, [&](int64_t task) {
    const Share share = split.share(task);
    const int64_t groups = ceil_div(share.row_end - share.row, kGroup);
    const Multiplier multiplier;
    // Unpacking is a pass too. Several groups fetch the next panel between them.
    const int64_t passes = multiplier.passes(share.row_end - share.row) + (block_bytes < kBlock * kPanel);
    // The first pass reads all over a block, which must have arrived by then.
    const int64_t lead = groups > 1 ? used_bytes : 4096 + (passes > 1 ? block_bytes : 0);
    Prefetcher prefetcher(w.values + share.panel * panel_bytes, used_bytes, panel_bytes, lead,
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
          multiplier.add_block(x[row / kGroup * blocks + block], rows, weights, size, prefetcher, sums);
        }
        finish(p, sums[0], kPanel, row, rows, column, width);
      }
  });
}

}  // namespace
}  // namespace jaxformers
