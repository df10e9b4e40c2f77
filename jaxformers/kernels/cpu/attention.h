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
// With kGoesOn, the sums go on from what `out` holds.
template <int kWidth, bool kGoesOn = false>
INLINE void spread_product(const float* a, int64_t across, int64_t along, int64_t count, const Lanes<kWidth>* b,
                           int64_t size, Lanes<kWidth>* out) {
  constexpr int kSpread = kRegisters / 4;
  for (int64_t first = 0; first < count; first += kSpread) {
    const float* lines[kSpread];
    UNROLL for (int i = 0; i < kSpread; ++i) lines[i] = a + min(first + i, count - 1) * across;
    Floats sums[kSpread][kWidth];
    UNROLL for (int i = 0; i < kSpread; ++i)
      UNROLL for (int h = 0; h < kWidth; ++h) sums[i][h] = kGoesOn ? out[first + i].part[h] : Floats{};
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

// Adds a head's relative bias to scores that are not yet scaled. A block's indices are consecutive, so one key's
// biases lie side by side in the table. `padded` repeats the table's ends, for the keys beyond its reach.
template <int kWidth>
INLINE void add_bias(const Attention& a, const QueryBlock& block, int64_t head, float* padded, Lanes<kWidth>* scores) {
  constexpr int64_t kMargin = kWidth * kLanes;
  const int64_t size = 2 * a.reach + 1;
  const float* table = a.bias + head * size;
  for (int64_t i = 0; i < kMargin; ++i) padded[i] = table[0], padded[kMargin + size + i] = table[size - 1];
  __builtin_memcpy(padded + kMargin, table, size * sizeof(float));
  const float unscale = 1 / a.scale;
  for (int64_t key = block.key; key < block.key_end; ++key) {
    const int64_t distance = int64_t(a.mask.query_indices[block.first]) - a.mask.key_indices[key];
    const float* biases = padded + kMargin + a.reach + min(max(distance, -a.reach - kMargin), a.reach);
    UNROLL for (int h = 0; h < kWidth; ++h) scores[key - block.key].part[h] += load(biases + h * kLanes) * unscale;
  }
}

// One head's keys or values, copied end to end. `data` is null where they are read in place.
struct Gathered {
  const float* data;
  int64_t first_key;
};

INLINE size_t block_bytes(const Attention& a, int64_t keys) {
  return (keys + a.depth + 2 * kLanes) * sizeof(Lanes<2>) + ceil_div(2 * a.reach + 1 + 4 * kLanes, 16) * 64;
}

// With a query to a lane, keys and values need no turning, and the softmax needs no sums across lanes.
template <int kWidth>
void attend_block(const Attention& a, const QueryBlock& block, int64_t head, int64_t head_end, Gathered own_keys,
                  Gathered own_values, void* scratch) {
  using Row = Lanes<kWidth>;
  const int64_t query = block.first, key = block.key, keys = block.key_end - key;
  Row *scores = static_cast<Row*>(scratch), *turned = scores + keys + kLanes;
  float* padded_bias = reinterpret_cast<float*>(turned + a.depth + kLanes);
  Ints lowest[kWidth], highest[kWidth];
  View seen_by_all = view_of(a.mask, query);
  for (int i = 0; i < kWidth * kLanes; ++i) {
    const View view = view_of(a.mask, query + min(i, block.count - 1));
    lowest[i / kLanes][i % kLanes] = view.lowest, highest[i / kLanes][i % kLanes] = view.highest;
    seen_by_all = common(seen_by_all, view);
  }

  const Floats unseen = splat(-__builtin_inff());
  const float to_base_2 = a.scale * kLog2E;
  const bool in_place = !own_keys.data;
  const int64_t key_stride = in_place ? a.kv_heads * a.key.step : a.depth;
  const int64_t value_stride = in_place ? a.kv_heads * a.value.step : a.depth;
  for (; head < head_end; ++head) {
    const HeadOffsets at = offsets_of(a, head), next = offsets_of(a, min(head + 1, a.heads - 1));
    const int64_t gathered_at = keys ? (key - own_keys.first_key) * a.depth : 0;
    const float* first_key = in_place ? token_at(a, a.key, key) + at.key : own_keys.data + gathered_at;
    const float* first_value = in_place ? token_at(a, a.value, key) + at.value : own_values.data + gathered_at;
    turn_in(block.count, a.depth, turned,
            [&](int64_t q, int64_t d, int64_t size) { return load(token_at(a, a.query, query + q) + at.query + d, size); });
    spread_product(first_key, key_stride, 1, keys, turned, a.depth, scores);
    if (a.bias) add_bias(a, block, head, padded_bias, scores);

    Row best, sum = {};
    UNROLL for (int h = 0; h < kWidth; ++h) best.part[h] = splat(kHidden);
    for (int64_t k = 0; k < keys; ++k) {
      if (!sees(a.mask, seen_by_all, key + k)) {
        const int32_t index = a.mask.key_indices[key + k];
        const bool in_row = a.mask.key_rows[key + k] == seen_by_all.row;
        UNROLL for (int h = 0; h < kWidth; ++h) {
          const Floats score = in_row ? scores[k].part[h] : unseen;
          scores[k].part[h] = (lowest[h] <= index) & (index <= highest[h]) ? score : unseen;
        }
      }
      UNROLL for (int h = 0; h < kWidth; ++h) best.part[h] = max(scores[k].part[h], best.part[h]);
    }
    for (int64_t k = 0; k < keys; ++k) {
      // The softmax leaves memory idle, so it fetches these values and the next head's keys.
      for (int64_t d = 0; in_place && d < a.depth; d += 16) {
        __builtin_prefetch(first_value + k * value_stride + d);
        __builtin_prefetch(first_key + k * key_stride + next.key - at.key + d, 0, 2);
      }
      UNROLL for (int h = 0; h < kWidth; ++h)
        sum.part[h] += scores[k].part[h] = exp2((scores[k].part[h] - best.part[h]) * to_base_2);
    }
    UNROLL for (int h = 0; h < kWidth; ++h) sum.part[h] = sum.part[h] == 0 ? Floats{} : 1 / sum.part[h];

    // The product passes over its values many times, so it takes as many at once as stay in the first cache.
    constexpr int64_t kAtOnce = 64;
    spread_product(first_value, 1, value_stride, a.depth, scores, min(keys, kAtOnce), turned);
    for (int64_t k = kAtOnce; k < keys; k += kAtOnce)
      spread_product<kWidth, true>(first_value + k * value_stride, 1, value_stride, a.depth, scores + k, min(keys - k, kAtOnce), turned);
    turn_out(block.count, a.depth, turned, sum, a.out + (query * a.heads + head) * a.depth, a.heads * a.depth);
  }
}

INLINE void attend_block(const Attention& a, const QueryBlock& block, int64_t head, int64_t head_end, Gathered keys,
                         Gathered values, void* scratch) {
  (block.count > kLanes ? attend_block<2> : attend_block<1>)(a, block, head, head_end, keys, values, scratch);
}

// Some pairs of a head and a block, numbered head by head. In place, a head's keys lie so far apart that few of them
// fit in a cache at once. Copied end to end, they serve all these blocks from the second-level cache.
void attend_run(const Attention& a, const QueryBlock* blocks, int64_t count, int64_t first_pair, int64_t pair_end,
                const Workers& workers) {
  int64_t first = a.batch * a.keys, end = 0;
  for (const QueryBlock* block = blocks; block < blocks + count; ++block)
    if (block->key < block->key_end) first = min(first, block->key), end = max(end, block->key_end);
  const int64_t keys = max(end - first, 0), room = ceil_div(keys * a.depth, 16) * 16;
  float* own_keys = static_cast<float*>(workers.scratch(2 * room * sizeof(float) + block_bytes(a, keys)));
  float* own_values = own_keys + room;
  for (int64_t pair = first_pair; pair < pair_end; ++pair) {
    const int64_t head = pair / count;
    const HeadOffsets at = offsets_of(a, head);
    const bool has_new_keys = pair == first_pair || pair % (count * a.heads / a.kv_heads) == 0;
    for (int64_t k = 0; has_new_keys && k < keys; ++k)
      each_vector(a.depth, [&](int64_t d, int64_t size) INLINED {
        store(own_keys + k * a.depth + d, load(token_at(a, a.key, first + k) + at.key + d, size), size);
        store(own_values + k * a.depth + d, load(token_at(a, a.value, first + k) + at.value + d, size), size);
      });
    attend_block(a, blocks[pair % count], head, head + 1, {own_keys, first}, {own_values, first}, own_values + room);
  }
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

void attention(const Attention& a, const Workers& workers) {
  const int64_t work = a.batch * a.queries * a.keys * a.heads * a.depth;
  // Each part of the work is split among groups of heads, until every thread has `tasks_each`.
  auto by_heads = [&](int64_t parts, int64_t tasks_each, auto body) {
    const int64_t groups = min(a.heads, ceil_div(tasks_each * workers.count(), parts));
    parallel(workers, parts * groups, work, [&](int64_t task) {
      body(task / groups, task % groups * a.heads / groups, (task % groups + 1) * a.heads / groups);
    });
  };
  // Beams see different keys of each index, so a block of them would read mostly what is hidden.
  if (a.queries <= kLanes / 2 || a.mask.ancestry)
    return by_heads(a.batch, 1, [&](int64_t line, int64_t head, int64_t head_end) {
      for (int64_t query = 0; query < a.queries; ++query) attend_one(a, line * a.queries + query, head, head_end, workers);
    });

  auto* blocks = static_cast<QueryBlock*>(workers.scratch(a.batch * a.queries * sizeof(QueryBlock), Workers::kForAllTasks));
  const int64_t count = plan_blocks(a, blocks);
  int64_t keys_seen = 0;
  for (int64_t index = 0; index < count; ++index) keys_seen += blocks[index].key_end - blocks[index].key;
  constexpr int64_t kManyKeys = 128, kRun = 32;
  const bool has_many_queries = a.queries > 8 * kLanes;
  if (keys_seen > kManyKeys * count && (has_many_queries || (a.batch == 1 && a.heads > a.kv_heads))) {
    const int64_t runs = ceil_div(count, kRun);
    // A few queries repay the copy only if the heads that share it stay in one task.
    const int64_t parts = has_many_queries ? a.heads : workers.count();
    return parallel(workers, parts * runs, work, [&](int64_t task) {
      const int64_t run = task % runs, part = task / runs;
      const int64_t first = run * count / runs, size = (run + 1) * count / runs - first, pairs = size * a.heads;
      attend_run(a, blocks + first, size, part * pairs / parts, (part + 1) * pairs / parts, workers);
    });
  }
  by_heads(count, 8, [&](int64_t index, int64_t head, int64_t head_end) {
    const QueryBlock& block = blocks[index];
    attend_block(a, block, head, head_end, {}, {}, workers.scratch(block_bytes(a, block.key_end - block.key)));
  });
}

}  // namespace
}  // namespace jaxformers
