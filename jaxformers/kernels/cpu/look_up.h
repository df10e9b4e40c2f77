// Reading rows of an int8 table: each block is scaled, and its rotation undone. quantized.py defines it.
#pragma once

#include "rounding.h"

namespace jaxformers {
namespace {

void int8_row(const LookUp& t, int64_t id, float* out) {
  const int64_t blocks = ceil_div(t.inputs, kBlock), column = id % kPanel;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t index = id / kPanel * blocks + block, start = block * kBlock;
    const uint8_t* stored = t.values + index * kBlock * kPanel + 4 * column;
    uint8_t bytes[kBlock];
    UNROLL for (int at = 0; at < kBlock; at += 4) store(bytes + at, load<int32_t>(stored + at * kPanel));
    float levels[kBlock];
    for (int at = 0; at < kBlock; ++at) levels[at] = bytes[at] - 128;
    Floats x[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) x[v] = load(levels + v * kLanes);
    rotate(x);
    each_vector(min(kBlock, t.inputs - start), [&](int64_t at, int64_t count) INLINED {
      store(out + start + at, x[at / kLanes] * t.scales[index * kPanel + column] * load(t.gain + start + at, count), count);
    });
  }
}

// An id outside the table is clamped, as XLA does.
void int8_rows(const LookUp& t, const Workers& workers) {
  constexpr int64_t kRows = 16;
  parallel(workers, ceil_div(t.count, kRows), 4 * t.count * t.inputs, [&](int64_t task) {
    for (int64_t row = task * kRows; row < min((task + 1) * kRows, t.count); ++row)
      int8_row(t, min(max(t.ids[row], 0), t.outputs - 1), t.out + row * t.inputs);
  });
}

}  // namespace
}  // namespace jaxformers
