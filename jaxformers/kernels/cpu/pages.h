// How keys and values lie within a page, and writing them there. paged_attention.py says what the pages hold.
//
// A key head's part of a page is one block: its values by token, then its keys by channel. So one vector holds a
// channel of several keys, and no score needs a sum across lanes. In 16 bits, a value's channel is paired with the next
// token's, and a key's with its own next channel.
#pragma once

#include "heads.h"

namespace jaxformers {
namespace {

// How many numbers an element holds.
template <typename Element>
constexpr int64_t kPack = kIsPair<Element> ? 2 : 1;

template <typename Element>
struct Block {
  Element *values, *keys;
  float *key_scales, *value_scales;  // For pairs.
};

// The block of a sequence's `number`th page. A table that points outside the pool is clamped, as XLA does.
template <typename Element>
INLINE Block<Element> block_of(const PagedAttention& a, int64_t start, int64_t number, int64_t kv_head) {
  const int64_t page = min(max(a.table[min(start + number, a.entries - 1)], 0), a.pages - 1);
  const int64_t block = (page * a.layers + a.layer) * a.kv_heads + kv_head, half = kPageTokens * a.depth / kPack<Element>;
  Element* values = static_cast<Element*>(a.pool) + block * 2 * half;
  if constexpr (!kIsPair<Element>) return {values, values + half};
  float* scales = a.scales + block * 2 * kPageTokens;
  return {values, values + half, scales, scales + kPageTokens};
}

// What takes a vector to the length that pairs have.
INLINE float pair_scale(const float* x, int64_t depth) {
  Floats squares = {};
  each_vector(depth, [&](int64_t d, int64_t count) INLINED { squares = multiply_add(load(x + d, count), load(x + d, count), squares); });
  return __builtin_sqrtf(total(squares) + 1e-30f) * (1 / kPairLength);
}

INLINE Halves to_int16(Floats x) { return __builtin_convertvector(nearest(x), Halves); }

// A hidden value is multiplied by zero, which would not hide a NaN. So that goes into the key, whose score is replaced.
template <typename Element>
void write_token(const PagedAttention& a, int64_t token, int64_t kv_head) {
  const int64_t index = max(a.indices[token], 0), slot = index % kPageTokens, depth = a.depth;
  const Block<Element> to = block_of<Element>(a, a.starts[token], index / kPageTokens, kv_head);
  const float* key = a.key.data + (token * a.kv_heads + kv_head) * a.key.step;
  const float* value = a.value.data + (token * a.kv_heads + kv_head) * a.value.step;
  const float value_scale = pair_scale(value, depth);
  const bool is_finite = value_scale < __builtin_inff();
  if constexpr (kIsPair<Element>) {
    const float key_scale = pair_scale(key, depth);
    to.key_scales[slot] = is_finite ? key_scale : __builtin_nanf("");
    to.value_scales[slot] = is_finite ? value_scale : 0;
    char* values = reinterpret_cast<char*>(to.values + slot / 2 * depth) + slot % 2 * sizeof(int16_t);
    each_vector(depth, [&](int64_t d, int64_t count) INLINED {
      Pair keys[kLanes / 2];
      store(keys, to_int16(load(key + d, count) * (1 / key_scale)));
      for (int64_t i = 0; i < count / 2; ++i) to.keys[(d / 2 + i) * kPageTokens + slot] = keys[i];
      const Halves rounded = to_int16(load(value + d, count) * (1 / value_scale));
      for (int64_t i = 0; i < count; ++i) store(values + (d + i) * sizeof(Pair), uint16_t{rounded[i]});
    });
  } else {
    for (int64_t d = 0; d < depth; ++d) to.keys[d * kPageTokens + slot] = is_finite ? key[d] : __builtin_nanf("");
    each_vector(depth, [&](int64_t d, int64_t count) INLINED {
      store(to.values + slot * depth + d, is_finite ? load(value + d, count) : Floats{}, count);
    });
  }
}

template <typename Element>
void write_pages(const PagedAttention& a, int64_t tokens, const Workers& workers) {
  constexpr int64_t kTokens = 64, kCost = 16;  // A number costs about as much to place as this many products.
  parallel(workers, ceil_div(tokens, kTokens) * a.kv_heads, tokens * a.kv_heads * a.depth * kCost, [&](int64_t task) {
    const int64_t first = task / a.kv_heads * kTokens;
    for (int64_t token = first; token < min(first + kTokens, tokens); ++token)
      if (a.starts[token] >= 0) write_token<Element>(a, token, task % a.kv_heads);
  });
}

}  // namespace
}  // namespace jaxformers
