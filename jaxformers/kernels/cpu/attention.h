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
};

// turned[column] holds that column of up to kQueries rows, one to a lane. `read(row, column, count)` gives
// a row's vector. `turned` has room for whole vectors' worth of columns.
template <typename Read>
INLINE void turn_in(int64_t rows, int64_t columns, Pair* turned, Read read) {
  for (int h = 0; h < 2; ++h)
    each_vector(columns, [&](int64_t at, int64_t count) INLINED {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read(min(h * kLanes + i, rows - 1), at, count);
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) turned[at + i].half[h] = square[i];
    });
}

// The way back, with each row scaled by its lane of `scale`.
INLINE void turn_out(int64_t rows, int64_t columns, const Pair* turned, Pair scale, float* out, int64_t stride) {
  for (int h = 0; h * kLanes < rows; ++h)
    each_vector(columns, [&](int64_t at, int64_t count) INLINED {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = turned[at + i].half[h] * scale.half[h];
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i)
        if (h * kLanes + i < rows) store(out + (h * kLanes + i) * stride + at, square[i], count);
    });
}

// Whether any of `rows` queries sees any of the eight keys from `key` on.
INLINE bool any_visible(const uint8_t* visible, int64_t rows, int64_t keys, int64_t key) {
  uint64_t any = 0;
  for (int64_t row = 0; row < rows; ++row) any |= load<uint64_t>(visible + row * keys + key, keys - key);
  return any;
}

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
  int64_t begin = 0, end = ceil_div(a.keys, 8) * 8;
  while (begin < end && !any_visible(visible, count, a.keys, begin)) begin += 8;
  while (begin < end && !any_visible(visible, count, a.keys, end - 8)) end -= 8;
  begin = min(begin, a.keys);
  const int64_t keys = min(end, a.keys) - begin;

  Pair* seen = static_cast<Pair*>(workers.scratch((2 * keys + a.depth + 3 * kQueries) * sizeof(Pair)));
  Pair *scores = seen + keys + kQueries, *turned = scores + keys + kQueries;
  turn_in(count, keys, seen, [&](int64_t q, int64_t key, int64_t size) {
    return from_bytes(load<Bytes>(visible + q * a.keys + begin + key, size));
  });

  const float to_base_2 = a.scale * kLog2E;
  for (; head < head_end; ++head) {
    const int64_t queries_at = (line * a.queries + first) * stride + head * a.depth;
    const int64_t keys_at = (line * a.keys + begin) * stride + head * a.depth;
    turn_in(count, a.depth, turned,
            [&](int64_t q, int64_t d, int64_t size) { return load(a.query + queries_at + q * stride + d, size); });
    spread_product(a.key + keys_at, stride, 1, keys, turned, a.depth, scores);

    Pair best = {{splat(kHidden), splat(kHidden)}}, sum = {};
    for (int64_t key = 0; key < keys; ++key)
      UNROLL for (int h = 0; h < 2; ++h)
        best.half[h] = max(seen[key].half[h] != 0 ? scores[key].half[h] : splat(kHidden), best.half[h]);
    for (int64_t key = 0; key < keys; ++key)
      UNROLL for (int h = 0; h < 2; ++h) {
        const Floats weight = exp2((scores[key].half[h] - best.half[h]) * to_base_2);
        sum.half[h] += scores[key].half[h] = seen[key].half[h] != 0 ? weight : Floats{};
      }
    for (Floats& half : sum.half) half = half == 0 ? Floats{} : 1 / half;

    spread_product(a.value + keys_at, 1, stride, a.depth, scores, keys, turned);
    turn_out(count, a.depth, turned, sum, a.out + queries_at, stride);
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

  // Keys go four at a time. Past the last, the last is read again, and gets no weight.
  auto four_from = [&](const float* base, int64_t key, const float* (&rows)[4]) {
    UNROLL for (int i = 0; i < 4; ++i) rows[i] = base + places[min(key + i, keys - 1)];
  };
  const float *now[4], *next[4];
  for (int64_t key = 0; key < keys; key += 4) {
    four_from(a.key, key, now), four_from(a.key, key + 4, next);
    for (int64_t h = 0, at = 0; h < heads; ++h, at += a.depth) {
      Floats dots[4] = {};
      each_vector(a.depth, [&](int64_t d, int64_t count) INLINED {
        const Floats q = load(a.query + query_at + at + d, count);
        UNROLL for (int i = 0; i < 4; ++i) {
          __builtin_prefetch(next[i] + at + d);
          dots[i] += q * load(now[i] + at + d, count);
        }
      });
      store(scores + h * room + key, sum4(dots[0], dots[1], dots[2], dots[3]));
    }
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
  for (int64_t key = 0; key < keys; key += 4) {
    four_from(a.value, key, now), four_from(a.value, key + 4, next);
    for (int64_t h = 0, at = 0; h < heads; ++h, at += a.depth) {
      const Four weights = load<Four>(scores + h * room + key);
      each_vector(a.depth, [&](int64_t d, int64_t count) INLINED {
        Floats sum = load(a.out + query_at + at + d, count);
        UNROLL for (int i = 0; i < 4; ++i) {
          __builtin_prefetch(next[i] + at + d);
          sum += weights[i] * load(now[i] + at + d, count);
        }
        store(a.out + query_at + at + d, sum, count);
      });
    }
  }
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
