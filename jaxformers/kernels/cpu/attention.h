// Attention that computes only what the mask lets queries see, so packed rows and an empty cache cost nothing.
#pragma once

#include "activations.h"
#include "mask.h"

namespace jaxformers {
namespace {

constexpr float kHidden = -3.4e38f;

// One value for each of up to kWidth * kLanes queries, a query to a lane.
template <int kWidth>
struct Lanes {
  Floats part[kWidth];
};

// Consecutive queries of one row. `first` counts through the whole batch.
struct QueryBlock {
  int64_t first, count;
};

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

// turned[column] holds that column of the rows, one to a lane. `read(row, column, count)` gives
// a row's vector. `turned` has room for whole vectors' worth of columns.
template <int kWidth, typename Read>
INLINE void turn_in(int64_t rows, int64_t columns, Lanes<kWidth>* turned, Read read) {
  for (int h = 0; h < kWidth; ++h)
    each_vector(columns, [&](int64_t at, int64_t count) INLINED {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read(min(h * kLanes + i, rows - 1), at, count);
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) turned[at + i].part[h] = square[i];
    });
}

// The way back, with each row scaled by its lane of `scale`.
template <int kWidth>
INLINE void turn_out(int64_t rows, int64_t columns, const Lanes<kWidth>* turned, Lanes<kWidth> scale, float* out,
                     int64_t stride) {
  for (int h = 0; h < kWidth; ++h)
    each_vector(columns, [&](int64_t at, int64_t count) INLINED {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = turned[at + i].part[h] * scale.part[h];
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i)
        if (h * kLanes + i < rows) store(out + (h * kLanes + i) * stride + at, square[i], count);
    });
}

// out[i] = sum over j < size of a[i * across + j * along] * b[j], for i < count. `out` has room to spare.
template <int kWidth>
INLINE void spread_product(const float* a, int64_t across, int64_t along, int64_t count, const Lanes<kWidth>* b,
                           int64_t size, Lanes<kWidth>* out) {
  constexpr int kSpread = kRegisters / 4;
  for (int64_t first = 0; first < count; first += kSpread) {
    const float* lines[kSpread];
    UNROLL for (int i = 0; i < kSpread; ++i) lines[i] = a + min(first + i, count - 1) * across;
    Floats sums[kSpread][kWidth] = {};
    for (int64_t j = 0; j < size; ++j) {
      Floats column[kWidth];
      UNROLL for (int h = 0; h < kWidth; ++h) column[h] = b[j].part[h];
      UNROLL for (int i = 0; i < kSpread; ++i) {
        const Floats factor = splat(lines[i][j * along]);
        UNROLL for (int h = 0; h < kWidth; ++h) sums[i][h] += factor * column[h];
      }
    }
    UNROLL for (int i = 0; i < kSpread; ++i)
      UNROLL for (int h = 0; h < kWidth; ++h) out[first + i].part[h] = sums[i][h];
  }
}

// With a query to a lane, keys and values are read where they lie, and the softmax needs no sums across lanes.
template <int kWidth>
void attend_block(const Attention& a, const QueryBlock& block, int64_t head, int64_t head_end, const Workers& workers) {
  using Row = Lanes<kWidth>;
  const int64_t query = block.first;
  View views[kWidth * kLanes];
  for (int64_t q = 0; q < kWidth * kLanes; ++q) views[q] = view_of(a.mask, query + min(q, block.count - 1));
  View whole = views[0];
  for (const View& view : views) whole = joined(whole, view);
  int64_t key = query / a.queries * a.keys, key_end = key + a.keys;
  while (key < key_end && !sees(a.mask, whole, key)) ++key;
  while (key < key_end && !sees(a.mask, whole, key_end - 1)) --key_end;
  const int64_t keys = key_end - key;

  Row* seen = static_cast<Row*>(workers.scratch((2 * keys + a.depth + 3 * kLanes) * sizeof(Row)));
  Row *scores = seen + keys + kLanes, *turned = scores + keys + kLanes;
  for (int h = 0; h < kWidth; ++h) {
    Ints lowest, highest;
    for (int i = 0; i < kLanes; ++i) lowest[i] = views[h * kLanes + i].lowest, highest[i] = views[h * kLanes + i].highest;
    for (int64_t k = 0; k < keys; ++k) {
      const int32_t index = a.mask.key_indices[key + k];
      const float in_row = a.mask.key_rows[key + k] == whole.row;
      seen[k].part[h] = (lowest <= index) & (index <= highest) ? splat(in_row) : Floats{};
    }
  }

  const float to_base_2 = a.scale * kLog2E;
  const float *first_key = token_at(a, a.key, key), *first_value = token_at(a, a.value, key);
  const int64_t key_stride = a.kv_heads * a.key.step, value_stride = a.kv_heads * a.value.step;
  for (; head < head_end; ++head) {
    const HeadOffsets at = offsets_of(a, head), next = offsets_of(a, min(head + 1, a.heads - 1));
    turn_in(block.count, a.depth, turned,
            [&](int64_t q, int64_t d, int64_t size) { return load(token_at(a, a.query, query + q) + at.query + d, size); });
    spread_product(first_key + at.key, key_stride, 1, keys, turned, a.depth, scores);

    Row best, sum = {};
    UNROLL for (int h = 0; h < kWidth; ++h) best.part[h] = splat(kHidden);
    for (int64_t k = 0; k < keys; ++k)
      UNROLL for (int h = 0; h < kWidth; ++h)
        best.part[h] = max(seen[k].part[h] != 0 ? scores[k].part[h] : splat(kHidden), best.part[h]);
    for (int64_t k = 0; k < keys; ++k) {
      // The softmax leaves memory idle, so it fetches these values and the next head's keys.
      for (int64_t d = 0; d < a.depth; d += 16) {
        __builtin_prefetch(first_value + k * value_stride + at.value + d);
        __builtin_prefetch(first_key + k * key_stride + next.key + d, 0, 2);
      }
      UNROLL for (int h = 0; h < kWidth; ++h) {
        const Floats weight = exp2((scores[k].part[h] - best.part[h]) * to_base_2);
        sum.part[h] += scores[k].part[h] = seen[k].part[h] != 0 ? weight : Floats{};
      }
    }
    UNROLL for (int h = 0; h < kWidth; ++h) sum.part[h] = sum.part[h] == 0 ? Floats{} : 1 / sum.part[h];

    spread_product(first_value + at.value, 1, value_stride, a.depth, scores, keys, turned);
    turn_out(block.count, a.depth, turned, sum, a.out + (query * a.heads + head) * a.depth, a.heads * a.depth);
  }
}

// Cuts the queries into blocks, and returns how many. A block holds one row, so that it pays for no other
// row's keys, and never multiplies another row's NaN by zero.
int64_t plan_blocks(const Attention& a, QueryBlock* blocks) {
  const int32_t* rows = a.mask.query_rows;
  int64_t count = 0;
  for (int64_t query = 0; query < a.batch * a.queries; query += blocks[count++].count) {
    const int64_t most = min(2 * kLanes, a.queries - query % a.queries);
    int64_t size = 1;
    while (size < most && rows[query + size] == rows[query]) ++size;
    blocks[count] = {query, size};
  }
  return count;
}

// One query, as in a decoding step: the cache is read once, front to back.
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

void attention(const Attention& a, const Workers& workers) {
  // Beams see different keys of each index, so a block of them would read mostly what is hidden.
  const bool few = a.queries <= kLanes / 2 || a.mask.ancestry;
  auto* blocks = static_cast<QueryBlock*>(workers.scratch(a.batch * a.queries * sizeof(QueryBlock), Workers::kForAllTasks));
  const int64_t count = few ? a.batch : plan_blocks(a, blocks);
  const int64_t groups = min(a.heads, ceil_div((few ? 1 : 8) * workers.count(), count));
  parallel(workers, count * groups, a.batch * a.queries * a.keys * a.heads * a.depth, [&](int64_t task) {
    const int64_t group = task % groups, index = task / groups;
    const int64_t head = group * a.heads / groups, head_end = (group + 1) * a.heads / groups;
    if (!few) return (blocks[index].count > kLanes ? attend_block<2> : attend_block<1>)(a, blocks[index], head, head_end, workers);
    for (int64_t query = 0; query < a.queries; ++query) attend_one(a, index * a.queries + query, head, head_end, workers);
  });
}

}  // namespace
}  // namespace jaxformers
