// Residual sum and layer norm, a row at a time while it is in the first cache.
#pragma once

#include "simd.h"

namespace jaxformers {
namespace {

void normalize_row(const Norm& n, int64_t row) {
  const float* x = n.x + row * n.width;
  const float* summand = n.residual ? n.residual + row * n.width : nullptr;
  const float *residual = n.adds_after ? nullptr : summand, *after = n.adds_after ? summand : nullptr;
  float* out = n.out + row * n.width;
  Floats sum = {}, squares = {};
  each_vector(n.width, [&](int64_t at, int64_t count) INLINED {
    Floats value = load(x + at, count) + (residual ? load(residual + at, count) : Floats{});
    store(out + at, value, count);
    sum += value;
  });
  const float mean = n.centres ? total(sum) / n.width : 0;
  each_vector(n.width, [&](int64_t at, int64_t count) INLINED {
    // These passes leave memory idle, so they fetch the next row.
    __builtin_prefetch(x + n.width + at);
    if (residual) __builtin_prefetch(residual + n.width + at);
    store(out + at, load(out + at, count) - mean, count);
    squares += load(out + at, count) * load(out + at, count);
  });
  const float inverse = 1 / __builtin_sqrtf(total(squares) / n.width + n.epsilon);
  const float *scale = n.scale, *bias = n.bias, offset = n.offset;
  each_vector(n.width, [&](int64_t at, int64_t count) INLINED {
    __builtin_prefetch(out + n.width + at, 1);
    store(out + at, load(out + at, count) * inverse * (load(scale + at, count) + offset) + (bias ? load(bias + at, count) : Floats{}), count);
  });
  if (after) each_vector(n.width, [&](int64_t at, int64_t count) INLINED { store(out + at, load(out + at, count) + load(after + at, count), count); });
}

void layer_norm(const Norm& n, const Workers& workers) {
  constexpr int64_t kRows = 16;
  parallel(workers, ceil_div(n.rows, kRows), n.rows * n.width, [&](int64_t task) {
    for (int64_t row = task * kRows; row < min((task + 1) * kRows, n.rows); ++row) normalize_row(n, row);
  });
}

}  // namespace
}  // namespace jaxformers
