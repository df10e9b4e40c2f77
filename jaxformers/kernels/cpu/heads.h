// Where a head's queries, keys and values are, and copies of them that suit many queries.
#pragma once

#include "simd.h"

namespace jaxformers {
namespace {

constexpr float kHidden = -3.4e38f;

// Where a query head, and the key and value that it reads, start within their tokens.
struct HeadOffsets {
  int64_t query, key, value;
};

INLINE HeadOffsets offsets_of(const Attention& a, int64_t head) {
  const int64_t group = a.heads / a.kv_heads, kv_head = head / group;
  return {kv_head * a.query.step + head % group * a.depth, kv_head * a.key.step, kv_head * a.value.step};
}

INLINE const float* token_at(const Attention& a, const Heads& x, int64_t token) {
  return x.data + token * a.kv_heads * x.step;
}

// Two 16-bit integers, for dot2. Coarse attention scales each query, key and value to this length, and weights to this
// sum, so that no sum of products can pass 32 bits.
using Pair = int32_t;
constexpr float kPairLength = 32000;
template <typename Element>
constexpr bool kIsPair = Element(0.5) == 0;

// Only their types are used: those of the sums of each kind of element.
Floats zero_sum(float);
Ints zero_sum(Pair);

INLINE Bits rounded_bits(Floats x, Floats factor) { return (Bits)(x * factor + kMagic); }
INLINE Ints paired(Bits low, Bits high) { return (Ints)((low & 0xffff) | high << 16); }
INLINE int64_t pairs_in(int64_t depth) { return ceil_div(depth, 2 * kLanes) * kLanes; }

// One head's keys and values, from `first_key` on. In pairs, a key's channel `d` lies with channel `d + kLanes`,
// and a value's channel with the next value's.
template <typename Element>
struct HeadKeys {
  int64_t first_key;
  const Element *keys, *values;
  int64_t key_stride, value_stride;
  const float *key_scales, *value_scales;  // For pairs.
  int64_t next_head;                       // How far on the next head's keys are, if these are read in place.
};

INLINE HeadKeys<float> in_place(const Attention& a, int64_t head) {
  const HeadOffsets at = offsets_of(a, head);
  return {0, a.key.data + at.key, a.value.data + at.value, a.kv_heads * a.key.step, a.kv_heads * a.value.step,
          nullptr, nullptr, a.key.step};
}

INLINE size_t copy_bytes(const Attention& a, int64_t keys) { return ceil_div(keys * (4 * pairs_in(a.depth) + 2), 16) * 64; }

// Calls body(k, key, value) for `count` keys.
template <typename Body>
INLINE void each_key(const Attention& a, int64_t head, int64_t first, int64_t count, Body body) {
  const HeadKeys<float> from = in_place(a, head);
  for (int64_t k = 0; k < count; ++k) {
    const float *key = from.keys + (first + k) * from.key_stride, *value = from.values + (first + k) * from.value_stride;
    for (int64_t d = 0; d < a.depth; d += 16) {
      __builtin_prefetch(key + 6 * from.key_stride + d);
      __builtin_prefetch(value + 6 * from.value_stride + d);
    }
    body(k, key, value);
  }
}

// In place, a head's keys lie so far apart that few of them fit in a cache at once. Copied end to end, they do.
inline HeadKeys<float> copied(const Attention& a, int64_t head, int64_t first, int64_t count, float* room) {
  float *keys = room, *values = room + count * a.depth;
  each_key(a, head, first, count, [&](int64_t k, const float* key, const float* value) INLINED {
    each_vector(a.depth, [&](int64_t d, int64_t size) INLINED {
      store(keys + k * a.depth + d, load(key + d, size), size);
      store(values + k * a.depth + d, load(value + d, size), size);
    });
  });
  return {first, keys, values, a.depth, a.depth};
}

inline HeadKeys<Pair> copied(const Attention& a, int64_t head, int64_t first, int64_t count, Pair* room) {
  const int64_t pairs = pairs_in(a.depth), width = 2 * pairs;
  Pair *keys = room, *values = keys + count * pairs;
  float *key_scales = reinterpret_cast<float*>(values + count * width), *value_scales = key_scales + count;
  each_key(a, head, first, count, [&](int64_t k, const float* key, const float* value) INLINED {
    Floats key_squares = splat(1e-30f), value_squares = key_squares;
    each_vector(a.depth, [&](int64_t d, int64_t size) INLINED {
      key_squares += load(key + d, size) * load(key + d, size);
      value_squares += load(value + d, size) * load(value + d, size);
    });
    const Four squares = sum4(key_squares, value_squares, key_squares, value_squares);
    key_scales[k] = __builtin_sqrtf(squares[0]) * (1 / kPairLength);
    value_scales[k] = __builtin_sqrtf(squares[1]) * (1 / kPairLength);
    const Floats key_factor = splat(1 / key_scales[k]), value_factor = splat(1 / value_scales[k]);
    auto rounded = [&](const float* x, int64_t d, Floats factor) INLINED {
      return rounded_bits(load(x + min(d, a.depth), max(a.depth - d, 0)), factor);
    };
    for (int64_t d = 0; d < width; d += 2 * kLanes)
      store(keys + k * pairs + d / 2, paired(rounded(key, d, key_factor), rounded(key, d + kLanes, key_factor)));
    for (int64_t d = 0; d < width; d += kLanes) {
      Pair* to = values + k * width + d;
      const Bits bits = rounded(value, d, value_factor);
      store(to, bits);
      if (k) store(to - width, paired(load<Bits>(to - width), bits));
    }
  });
  return {first, keys, values, pairs, width, key_scales, value_scales};
}

}  // namespace
}  // namespace jaxformers
