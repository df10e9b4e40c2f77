// Attention that computes only what the mask lets queries see, so packed rows and an empty cache cost nothing.
#pragma once

#include "activations.h"

namespace jaxformers {
namespace {

constexpr int kQueries = 2 * kLanes;  // Queries taken together, one to a lane.
constexpr int kSpread = kRegisters / 4;
constexpr float kHidden = -3.4e38f;

struct Pair {
  Floats half[2];
  float& operator[](int64_t lane) { return reinterpret_cast<float*>(half)[lane]; }
};

// out[i] = sum over j < size of a[i * across + j * along] * b[j], for i < count. `out` has room to spare.
INLINE void spread_product(const float* a, int64_t across, int64_t along, int64_t count, const Pair* b, int64_t size,
                           Pair* out) {
  for (int64_t first = 0; first < count; first += kSpread) {
    const float* lines[kSpread];
    UNROLL for (int i = 0; i < kSpread; ++i) lines[i] = a + min(first + i, count - 1) * across;
    Floats sums[kSpread][2] = {};
    for (int64_t j = 0; j < size; ++j) {
      const Floats low = b[j].half[0], high = b[j].half[1];
      UNROLL for (int i = 0; i < kSpread; ++i) {
        const Floats factor = splat(lines[i][j * along]);
        sums[i][0] += factor * low;
        sums[i][1] += factor * high;
      }
    }
    UNROLL for (int i = 0; i < kSpread; ++i) out[first + i] = {{sums[i][0], sums[i][1]}};
  }
}

// Up to kQueries queries. With one to a lane, keys and values are read where they lie, and the softmax
// needs no sums across lanes.
void attend_block(const Attention& a, int64_t line, int64_t first, int64_t head, int64_t head_end, const Workers& workers) {
  const int64_t count = min(kQueries, a.queries - first), stride = a.heads * a.depth;
  const uint8_t* visible = a.visible + (line * a.queries + first) * a.keys;
  int64_t begin = a.keys, end = 0;
  for (const uint8_t* row = visible; row < visible + count * a.keys; row += a.keys) {
    for (int64_t key = 0; key < begin; ++key)
      if (row[key]) begin = key;
    for (int64_t key = a.keys; key > end; --key)
      if (row[key - 1]) end = key;
  }
  begin = min(begin, end);
  const int64_t keys = end - begin;

  Pair* seen = static_cast<Pair*>(workers.scratch((2 * keys + a.depth + 2 * kSpread) * sizeof(Pair)));
  Pair *scores = seen + keys, *turned = scores + keys + kSpread;
  for (int64_t key = 0; key < keys; ++key) seen[key] = {};
  for (int64_t q = 0; q < count; ++q)
    for (int64_t key = 0; key < keys; ++key) seen[key][q] = visible[q * a.keys + begin + key];

  for (; head < head_end; ++head) {
    const int64_t queries_at = (line * a.queries + first) * stride + head * a.depth;
    const int64_t keys_at = (line * a.keys + begin) * stride + head * a.depth;
    for (int64_t d = 0; d < a.depth; ++d) turned[d] = {};
    for (int64_t q = 0; q < count; ++q)
      for (int64_t d = 0; d < a.depth; ++d) turned[d][q] = a.query[queries_at + q * stride + d];
    spread_product(a.key + keys_at, stride, 1, keys, turned, a.depth, scores);

    Floats inverse[2];
    for (int h = 0; h < 2; ++h) {
      Floats best = splat(kHidden), sum = {};
      for (int64_t key = 0; key < keys; ++key)
        best = max(seen[key].half[h] != 0 ? scores[key].half[h] : splat(kHidden), best);
      for (int64_t key = 0; key < keys; ++key) {
        Floats weight = exp2((scores[key].half[h] - best) * (a.scale * kLog2E));
        sum += scores[key].half[h] = seen[key].half[h] != 0 ? weight : Floats{};
      }
      inverse[h] = sum == 0 ? Floats{} : 1 / sum;
    }

    spread_product(a.value + keys_at, 1, stride, a.depth, scores, keys, turned);
    for (int64_t d = 0; d < a.depth; ++d)
      for (int h = 0; h < 2; ++h) turned[d].half[h] *= inverse[h];
    for (int64_t q = 0; q < count; ++q)
      for (int64_t d = 0; d < a.depth; ++d) a.out[queries_at + q * stride + d] = turned[d][q];
  }
}

// One query, as in a decoding step: the cache is read once, front to back.
void attend_one(const Attention& a, int64_t line, int64_t query, int64_t head, int64_t head_end, const Workers& workers) {
  const int64_t heads = head_end - head, stride = a.heads * a.depth, room = ceil_div(a.keys, kLanes) * kLanes;
  const uint8_t* visible = a.visible + (line * a.queries + query) * a.keys;
  const int64_t query_at = (line * a.queries + query) * stride + head * a.depth;
  const int64_t keys_at = line * a.keys * stride + head * a.depth;
  float* scores = static_cast<float*>(workers.scratch((heads + 2) * room * sizeof(float)));
  int64_t* places = reinterpret_cast<int64_t*>(scores + heads * room);
  int64_t keys = 0;
  for (int64_t key = 0; key < a.keys; ++key)
    if (visible[key]) places[keys++] = keys_at + key * stride;

  auto fetch_ahead = [&](const float* base, int64_t key, int64_t at) {
    __builtin_prefetch(base + places[min(key + 4, keys - 1)] + at);
  };
  for (int64_t key = 0; key < keys; ++key)
    for (int64_t h = 0; h < heads; ++h) {
      Floats dot = {};
      each_vector(a.depth, [&](int64_t d, int64_t count) {
        fetch_ahead(a.key, key, h * a.depth + d);
        dot += load(a.query + query_at + h * a.depth + d, count) * load(a.key + places[key] + h * a.depth + d, count);
      });
      scores[h * room + key] = total(dot);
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

  __builtin_memset(a.out + query_at, 0, heads * a.depth * sizeof(float));
  for (int64_t key = 0; key < keys; ++key)
    for (int64_t h = 0; h < heads; ++h)
      each_vector(a.depth, [&, weight = scores[h * room + key]](int64_t d, int64_t count) {
        fetch_ahead(a.value, key, h * a.depth + d);
        float* out = a.out + query_at + h * a.depth + d;
        store(out, load(out, count) + weight * load(a.value + places[key] + h * a.depth + d, count), count);
      });
}

void attention(const Attention& a, const Workers& workers) {
  const bool few = a.queries <= kQueries / 4;
  const int64_t blocks = few ? 1 : ceil_div(a.queries, kQueries);
  const int64_t groups = min(a.heads, ceil_div((few ? 1 : 4) * workers.count(), a.batch * blocks));
  parallel(workers, a.batch * blocks * groups, a.batch * a.queries * a.keys * a.heads * a.depth, [&](int64_t task) {
    const int64_t group = task % groups, block = task / groups % blocks, line = task / groups / blocks;
    const int64_t head = group * a.heads / groups, head_end = (group + 1) * a.heads / groups;
    if (!few) return attend_block(a, line, block * kQueries, head, head_end, workers);
    for (int64_t query = 0; query < a.queries; ++query) attend_one(a, line, query, head, head_end, workers);
  });
}

}  // namespace
}  // namespace jaxformers
