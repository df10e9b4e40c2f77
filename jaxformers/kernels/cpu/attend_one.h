// Attention for one query, as in a decoding step: the cache is read once, front to back.
#pragma once

#include "activations.h"
#include "heads.h"
#include "mask.h"

namespace jaxformers {
namespace {

void attend_one(const Attention& a, int64_t query, int64_t head, int64_t head_end, const Workers& workers) {
  const int64_t heads = head_end - head, room = ceil_div(a.keys, kLanes) * kLanes;
  const float* own = token_at(a, a.query, query);
  float* out = a.out + (query * a.heads + head) * a.depth;
  float* scores = static_cast<float*>(workers.scratch((heads + 2) * room * sizeof(float) + heads * sizeof(HeadOffsets)));
  int64_t* places = reinterpret_cast<int64_t*>(scores + heads * room);
  HeadOffsets* offsets = reinterpret_cast<HeadOffsets*>(places + room);
  for (int64_t h = 0; h < heads; ++h) offsets[h] = offsets_of(a, head + h);
  const int64_t keys = list_keys(a, query, places);

  // Keys go four at a time. Past the last, the last is read again, and gets no weight.
  auto four_from = [&](const Heads& x, int64_t key, const float* (&rows)[4]) {
    UNROLL for (int i = 0; i < 4; ++i) rows[i] = token_at(a, x, places[min(key + i, keys - 1)]);
  };
  const float *now[4], *next[4];
  for (int64_t key = 0; key < keys; key += 4) {
    four_from(a.key, key, now), four_from(a.key, key + 4, next);
    for (int64_t h = 0; h < heads; ++h) {
      const int64_t at = offsets[h].key;
      const float* asking = own + offsets[h].query;
      Floats dots[4] = {};
      each_vector(a.depth, [&](int64_t d, int64_t count) INLINED {
        const Floats q = load(asking + d, count);
        UNROLL for (int i = 0; i < 4; ++i) {
          __builtin_prefetch(next[i] + at + d);
          dots[i] += q * load(now[i] + at + d, count);
        }
      });
      store(scores + h * room + key, sum4(dots[0], dots[1], dots[2], dots[3]));
    }
  }

  for (int64_t h = 0; a.bias && h < heads; ++h)
    for (int64_t key = 0; key < keys; ++key) {
      const int64_t distance = int64_t(a.mask.query_indices[query]) - a.mask.key_indices[places[key]];
      scores[h * room + key] += a.bias[(head + h) * (2 * a.reach + 1) + a.reach + min(max(distance, -a.reach), a.reach)] / a.scale;
    }

  for (float* row = scores; row < scores + heads * room; row += room) {
    for (int64_t key = keys; key % kLanes; ++key) row[key] = kHidden;
    Floats best = splat(kHidden), sum = {};
    for (int64_t key = 0; key < keys; key += kLanes) best = max(load(row + key), best);
    const float most = largest(best);
    for (int64_t key = 0; key < keys; key += kLanes) {
      Floats weight = exp2((load(row + key) - most) * (a.scale * kLog2E));
      store(row + key, weight);
      sum += weight;
    }
    const float all = total(sum);
    for (int64_t key = 0; key < keys; key += kLanes) store(row + key, load(row + key) / all);
  }

  __builtin_memset(out, 0, heads * a.depth * sizeof(float));
  for (int64_t key = 0; key < keys; key += 4) {
    four_from(a.value, key, now), four_from(a.value, key + 4, next);
    for (int64_t h = 0; h < heads; ++h) {
      const int64_t at = offsets[h].value;
      const Four weights = load<Four>(scores + h * room + key);
      each_vector(a.depth, [&](int64_t d, int64_t count) INLINED {
        Floats sum = load(out + h * a.depth + d, count);
        UNROLL for (int i = 0; i < 4; ++i) {
          __builtin_prefetch(next[i] + at + d);
          sum += weights[i] * load(now[i] + at + d, count);
        }
        store(out + h * a.depth + d, sum, count);
      });
    }
  }
}

}  // namespace
}  // namespace jaxformers
