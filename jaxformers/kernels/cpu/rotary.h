// Rotary positions for the queries and keys of one product, after their norms if they have any.
#pragma once

#include "layer_norm.h"

namespace jaxformers {
namespace {

void rotate_token(const Rotating& r, int64_t token) {
  const float *cos = r.cos + token * r.pairs, *sin = r.sin + token * r.pairs;
  const int64_t heads = r.kv_heads * r.parts;
  __builtin_memcpy(r.out + token * heads * r.depth, r.qkv + token * heads * r.depth, heads * r.depth * sizeof(float));
  for (int64_t head = 0; head < heads; ++head) {
    const int64_t part = head % r.parts;
    if (part == r.parts - 1) continue;  // A value.
    float *first = r.out + (token * heads + head) * r.depth, *second = first + r.pairs;
    const float* scale = part == r.parts - 2 ? r.key_scale : r.query_scale;
    if (scale) normalize_row({1, r.depth, first, nullptr, scale, nullptr, r.epsilon, false, first, r.offset}, 0);
    each_vector(r.pairs, [&](int64_t at, int64_t count) INLINED {
      const Floats a = load(first + at, count), b = load(second + at, count);
      const Floats c = load(cos + at, count), s = load(sin + at, count);
      store(first + at, multiply_add(a, c, -b * s), count);
      store(second + at, multiply_add(b, c, a * s), count);
    });
  }
}

void rotate_heads(const Rotating& r, const Workers& workers) {
  constexpr int64_t kTokens = 16;
  parallel(workers, ceil_div(r.tokens, kTokens), r.tokens * r.kv_heads * r.parts * r.depth, [&](int64_t task) {
    for (int64_t token = task * kTokens; token < min((task + 1) * kTokens, r.tokens); ++token) rotate_token(r, token);
  });
}

}  // namespace
}  // namespace jaxformers
