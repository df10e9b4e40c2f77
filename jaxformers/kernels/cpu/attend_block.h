// Attention for a block of queries, one to a lane. So keys and values need no turning, and the softmax needs no sums
// across lanes. Keys are taken a chunk at a time, so that their scores never leave the first cache.
#pragma once

#include "activations.h"
#include "heads.h"
#include "mask.h"

namespace jaxformers {
namespace {

template <typename Element>
constexpr int64_t kChunk = kIsPair<Element> ? 128 : 64;
// The most vectors of queries in a block. Eight sums of floats would leave AVX2 waiting for each.
template <typename Element>
constexpr int kWidest = kRegisters == 16 && !kIsPair<Element> ? 3 : 2;
constexpr int kSpread = kRegisters / 4;

// One value for each of up to kWidth * kLanes queries. It may also hold the bits of pairs.
template <int kWidth>
struct Lanes {
  Floats part[kWidth];
};

// turned[column] holds that column of the rows, one to a lane. It has room for whole vectors' worth of columns.
template <int kWidth>
INLINE void turn_in(int64_t rows, int64_t columns, const float* x, int64_t stride, Lanes<kWidth>* turned) {
  for (int h = 0; h < kWidth; ++h)
    each_vector(columns, [&](int64_t at, int64_t count) INLINED {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(x + min(h * kLanes + i, rows - 1) * stride + at, count);
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) turned[at + i].part[h] = square[i];
    });
}

// The way back, with each row scaled by its lane of `scale`. `rows` has a bit for each that is wanted.
template <int kWidth>
INLINE void turn_out(uint64_t rows, int64_t columns, const Lanes<kWidth>* turned, Lanes<kWidth> scale, float* out,
                     int64_t stride) {
  for (int h = 0; h < kWidth; ++h)
    each_vector(columns, [&](int64_t at, int64_t count) INLINED {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = turned[at + i].part[h] * scale.part[h];
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i)
        if (rows >> (h * kLanes + i) & 1) store(out + (h * kLanes + i) * stride + at, square[i], count);
    });
}

// Turns the queries into pairs where they lie, and returns their scales.
template <int kWidth>
INLINE Lanes<kWidth> pair_queries(int64_t depth, Lanes<kWidth>* turned) {
  Lanes<kWidth> scales;
  for (int h = 0; h < kWidth; ++h) {
    Floats squares[2] = {splat(1e-30f), {}};
    for (int64_t d = 0; d < depth; d += 2)
      UNROLL for (int i = 0; i < 2; ++i) squares[i] += turned[d + i].part[h] * turned[d + i].part[h];
    scales.part[h] = square_root(squares[0] + squares[1]) * (1 / kPairLength);
    const Floats factor = 1 / scales.part[h];
    for (int64_t first = 0; first < depth; first += 2 * kLanes)
      UNROLL for (int i = 0; i < kLanes; ++i) {
        const Bits high = first + kLanes < depth ? rounded_bits(turned[first + kLanes + i].part[h], factor) : Bits{};
        turned[first / 2 + i].part[h] = (Floats)paired(rounded_bits(turned[first + i].part[h], factor), high);
      }
  }
  return scales;
}

INLINE Floats add_product(Floats sum, float factor, Floats column) { return sum + factor * column; }
INLINE Ints add_product(Ints sum, Pair factor, Floats column) { return dot2(sum, factor + Ints{}, (Ints)column); }

// Calls take(i, h, part h of the sum over j < size of a[i * across + j * along] * b[j]), for i < count and a few more.
template <int kWidth, typename Element, typename Take>
INLINE void spread_product(const Element* a, int64_t across, int64_t along, int64_t count, const Lanes<kWidth>* b,
                           int64_t size, Take take) {
  for (int64_t first = 0; first < count; first += kSpread) {
    const Element* lines[kSpread];
    UNROLL for (int i = 0; i < kSpread; ++i) lines[i] = a + min(first + i, count - 1) * across;
    decltype(zero_sum(Element{})) sums[kSpread][kWidth] = {};
    int64_t j = 0;
    _Pragma("GCC unroll 2") do {
      Floats column[kWidth];
      UNROLL for (int h = 0; h < kWidth; ++h) column[h] = in_register(b[j].part[h]);
      UNROLL for (int i = 0; i < kSpread; ++i)
        UNROLL for (int h = 0; h < kWidth; ++h) sums[i][h] = add_product(sums[i][h], lines[i][j * along], column[h]);
    } while (++j < size);
    UNROLL for (int i = 0; i < kSpread; ++i)
      UNROLL for (int h = 0; h < kWidth; ++h) take(first + i, h, __builtin_convertvector(sums[i][h], Floats));
  }
}

// A head's relative biases, with the table's ends repeated for the keys beyond its reach. A block's indices are
// consecutive, so one key's biases lie side by side.
class Biases {
 public:
  static constexpr int64_t kMargin = 3 * kLanes;

  Biases(const Attention& a, int64_t head, float* room) : reach_(a.reach), middle_(room + kMargin + a.reach) {
    if (!a.bias) return;
    const int64_t size = 2 * a.reach + 1;
    const float* table = a.bias + head * size;
    for (int64_t i = 0; i < kMargin; ++i) room[i] = table[0], room[kMargin + size + i] = table[size - 1];
    __builtin_memcpy(room + kMargin, table, size * sizeof(float));
  }

  const float* from(int64_t distance) const { return middle_ + min(max(distance, -reach_ - kMargin), reach_); }

 private:
  int64_t reach_;
  const float* middle_;
};

// Sets the scores that the mask hides to minus infinity. Returns whether there were any.
template <int kWidth>
INLINE bool hide(const Mask& mask, const QueryBlock& block, int64_t key, int64_t keys, Lanes<kWidth>* scores) {
  int64_t k = 0;
  while (k + kLanes <= keys && sees_all(mask, block.seen_by_all, key + k)) k += kLanes;
  while (k < keys && sees(mask, block.seen_by_all, key + k)) ++k;
  if (k == keys) return false;
  Ints lowest[kWidth], highest[kWidth];
  for (int i = 0; i < kWidth * kLanes; ++i) {
    const View view = view_of(mask, block.first + min(i, block.count - 1));
    lowest[i / kLanes][i % kLanes] = view.lowest, highest[i / kLanes][i % kLanes] = view.highest;
  }
  const Floats unseen = splat(-__builtin_inff());
  for (; k < keys; ++k) {
    const int32_t index = mask.key_indices[key + k];
    const bool in_row = mask.key_rows[key + k] == block.seen_by_all.row;
    UNROLL for (int h = 0; h < kWidth; ++h) {
      const Floats score = in_row ? scores[k].part[h] : unseen;
      scores[k].part[h] = (lowest[h] <= index) & (index <= highest[h]) ? score : unseen;
    }
  }
  return true;
}

// Turns weights into pairs where they lie, each times its value's scale. `sum` is the sum of those products.
template <int kWidth>
INLINE void pair_weights(Lanes<kWidth>* weights, int64_t keys, Lanes<kWidth> sum) {
  weights[keys] = {};
  UNROLL for (int h = 0; h < kWidth; ++h) sum.part[h] = kPairLength / sum.part[h];
  for (int64_t k = 0; k < keys; k += 2)
    UNROLL for (int h = 0; h < kWidth; ++h) {
      const Bits low = rounded_bits(weights[k].part[h], sum.part[h]), high = rounded_bits(weights[k + 1].part[h], sum.part[h]);
      weights[k / 2].part[h] = (Floats)paired(low, high);
    }
}

INLINE size_t block_bytes(const Attention& a) {
  return (128 + 2 * a.depth + 4 * kLanes) * sizeof(Lanes<3>) + ceil_div(2 * a.reach + 1 + 2 * Biases::kMargin, 16) * 64;
}

// In pairs, a score's error is about 1.3e-5 of the most that its query and key could give. Pythia's could give 10,000s.
constexpr float kLargestCoarseScore = 400;

// Writes the results of the queries that have a bit in `wanted`. Returns those for which pairs were too coarse.
template <int kWidth, typename Element>
uint64_t attend_block(const Attention& a, const QueryBlock& block, int64_t head, const HeadKeys<Element>& own, void* scratch,
                      uint64_t wanted) {
  using Row = Lanes<kWidth>;
  constexpr bool kPairs = kIsPair<Element>;
  const int64_t depth = a.depth, room = ceil_div(depth, kLanes) * kLanes + kLanes;
  Row *queries = static_cast<Row*>(scratch), *sums = queries + room, *scores = sums + room;
  const Biases biases(a, head, reinterpret_cast<float*>(scores + kChunk<Element> + 1));

  const float* first_query = token_at(a, a.query, block.first) + offsets_of(a, head).query;
  turn_in(block.count, depth, first_query, a.kv_heads * a.query.step, queries);
  Row scale, best, total = {};  // `scale` takes a score to its natural unit.
  Row key_scale = {};           // Summed by weight, so that hidden keys do not count.
  UNROLL for (int h = 0; h < kWidth; ++h) scale.part[h] = splat(1), best.part[h] = splat(kHidden);
  if constexpr (kPairs) scale = pair_queries(depth, queries);
  UNROLL for (int h = 0; h < kWidth; ++h) scale.part[h] *= a.scale;
  for (int64_t d = 0; d < room - kLanes; ++d) sums[d] = {};

  for (int64_t key = block.key; key < block.key_end; key += kChunk<Element>) {
    const int64_t keys = min(kChunk<Element>, block.key_end - key), at = key - own.first_key;
    const Element *first_key = own.keys + at * own.key_stride, *first_value = own.values + at * own.value_stride;
    const Row earlier_best = best;
    // The scores past the last key repeat it, so they leave the best as it is.
    spread_product(first_key, own.key_stride, 1, keys, queries, kPairs ? pairs_in(depth) : depth,
                   [&](int64_t k, int h, Floats score) INLINED {
                     if constexpr (kPairs) score *= own.key_scales[at + min(k, keys - 1)];
                     best.part[h] = max(scores[k].part[h] = score, best.part[h]);
                   });
    if (a.bias) {
      Row unscale;
      UNROLL for (int h = 0; h < kWidth; ++h) unscale.part[h] = 1 / scale.part[h];
      for (int64_t k = 0; k < keys; ++k) {
        const float* bias = biases.from(int64_t(a.mask.query_indices[block.first]) - a.mask.key_indices[key + k]);
        UNROLL for (int h = 0; h < kWidth; ++h) scores[k].part[h] += load(bias + h * kLanes) * unscale.part[h];
      }
    }
    if (hide(a.mask, block, key, keys, scores) || a.bias) {
      best = earlier_best;
      for (int64_t k = 0; k < keys; ++k)
        UNROLL for (int h = 0; h < kWidth; ++h) best.part[h] = max(scores[k].part[h], best.part[h]);
    }

    Row to_base_2, kept, paired_sum;
    UNROLL for (int h = 0; h < kWidth; ++h) {
      to_base_2.part[h] = scale.part[h] * kLog2E;
      kept.part[h] = exp2((earlier_best.part[h] - best.part[h]) * to_base_2.part[h]);
      total.part[h] *= kept.part[h];
      key_scale.part[h] *= kept.part[h];
      paired_sum.part[h] = splat(1e-30f);
    }
    for (int64_t k = 0; k < keys; ++k) {
      // The softmax leaves memory idle, so it fetches these values and the next head's keys.
      for (int64_t d = 0; !kPairs && own.next_head && d < depth; d += 16) {
        __builtin_prefetch(first_value + k * own.value_stride + d);
        __builtin_prefetch(first_key + k * own.key_stride + own.next_head + d, 0, 2);
      }
      UNROLL for (int h = 0; h < kWidth; ++h) {
        Floats weight = exp2((scores[k].part[h] - best.part[h]) * to_base_2.part[h]);
        total.part[h] += weight;
        if constexpr (kPairs) key_scale.part[h] += weight * own.key_scales[at + k];
        if constexpr (kPairs) paired_sum.part[h] += weight *= own.value_scales[at + k];
        scores[k].part[h] = weight;
      }
    }
    if constexpr (kPairs) pair_weights(scores, keys, paired_sum);
    spread_product(first_value, 1, own.value_stride * (1 + kPairs), depth, scores, ceil_div(keys, 1 + kPairs),
                   [&](int64_t d, int h, Floats sum) INLINED {
                     if constexpr (kPairs) sum *= paired_sum.part[h] * (1 / kPairLength);
                     sums[d].part[h] = sums[d].part[h] * kept.part[h] + sum;
                   });
  }
  UNROLL for (int h = 0; h < kWidth; ++h) total.part[h] = total.part[h] == 0 ? Floats{} : 1 / total.part[h];
  turn_out(wanted, depth, sums, total, a.out + (block.first * a.heads + head) * depth, a.heads * depth);

  uint64_t too_coarse = 0;
  for (int h = 0; kPairs && h < kWidth; ++h) {
    const Ints is_large = scale.part[h] * key_scale.part[h] * total.part[h] > kLargestCoarseScore / (kPairLength * kPairLength);
    if (any(is_large))
      for (int i = 0; i < kLanes; ++i) too_coarse |= uint64_t(is_large[i] & 1) << (h * kLanes + i);
  }
  return too_coarse & wanted;
}

template <typename Element>
INLINE void attend_block(const Attention& a, const QueryBlock& block, int64_t head, const HeadKeys<Element>& own, void* scratch) {
  with_constant<kWidest<Element>>(ceil_div(block.count, kLanes), [&](auto width) {
    const uint64_t again = attend_block<width.value>(a, block, head, own, scratch, (uint64_t{1} << block.count) - 1);
    if (again) attend_block<width.value>(a, block, head, in_place(a, head), scratch, again);
  });
}

}  // namespace
}  // namespace jaxformers
