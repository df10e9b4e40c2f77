// Attention to one segment of a sequence's keys, read in place from its pages.
//
// Segments start at fixed indices, each gives a partial result of its own, and those are merged in order. So a query's
// result has the same bits in prefill and in decoding, beside any other query, and however the keys are split.
#pragma once

#include "activations.h"
#include "pages.h"

namespace jaxformers {
namespace {

constexpr int64_t kSegmentPages = 8, kSegment = kSegmentPages * kPageTokens, kTileWidth = kTileVectors * kLanes;

// One head of one token.
struct Query {
  int64_t first, last;  // The keys that it sees.
  const float* bias;    // Its head's, at a distance of zero. May be null.
  float scale;          // Takes its products with keys to scores.
};

// A softmax over some of the keys. The sums of their weighted values follow it in memory.
struct alignas(64) Partial {
  float best, total, unit;  // The sums are in `unit`s. The weights are relative to that of the `best` product.

  INLINED float* sums() { return reinterpret_cast<float*>(this + 1); }
  INLINED const float* sums() const { return reinterpret_cast<const float*>(this + 1); }
};

// In units of its own size, with room for whole tiles of sums.
INLINE int64_t partial_size(int64_t depth) { return 1 + ceil_div(depth, kTileWidth) * kTileWidth / 16; }

template <typename Element>
struct Segment {
  int64_t start;  // The index of its first key.
  const Element *keys[kSegmentPages], *values[kSegmentPages];
  alignas(64) float key_scales[kSegment], value_scales[kSegment];
};

// Asks for the blocks that come next, as fast as a tile reads these.
class BlockPrefetcher {
 public:
  BlockPrefetcher(const void* const* blocks, int64_t count, int64_t bytes) : next_(blocks), last_(blocks + count), bytes_(bytes) {}

  INLINED void some() {
    if (at_ >= end_) {
      if (next_ == last_) return;
      at_ = (uintptr_t)*next_++, end_ = at_ + bytes_;
    }
    UNROLL for (size_t line = 0; line < kTileWidth * sizeof(float); line += 64) __builtin_prefetch((void*)(at_ + line), 0, 2);
    at_ += kTileWidth * sizeof(float);
  }

 private:
  const void *const *next_, *const *last_;
  uintptr_t at_ = 0, end_ = 0, bytes_;
};

INLINE Floats multiply_into(Floats sum, float factor, Floats x) { return multiply_add(splat(factor), x, sum); }
INLINE Ints multiply_into(Ints sum, Pair factor, Ints x) { return dot2(sum, factor + Ints{}, x); }

// out[r][v] is the sum, for steps from `step` to `end`, of left[r][step] times the vector at right(step, v).
template <int kRows, typename Element, typename Right>
INLINE void multiply(const Element* left, int64_t left_stride, int64_t step, int64_t end, Right right, float* out,
                     int64_t out_stride, BlockPrefetcher& shared) {
  using Sums = decltype(zero_sum(Element{}));
  BlockPrefetcher prefetcher = shared;  // A copy stays in registers.
  Sums sums[kRows][kTileVectors] = {};
  do {
    prefetcher.some();
    Sums vectors[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) vectors[v] = in_register(load<Sums>(right(step, v)));
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Element factor = load<Element>(left + r * left_stride + step);
      UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = multiply_into(sums[r][v], factor, vectors[v]);
    }
  } while (++step < end);
  UNROLL for (int r = 0; r < kRows; ++r)
    UNROLL for (int v = 0; v < kTileVectors; ++v) store(out + r * out_stride + v * kLanes, __builtin_convertvector(sums[r][v], Floats));
  shared = prefetcher;
}

INLINE Ints lane_numbers() {
  Ints lanes;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

constexpr int64_t kRow = kSegment + kTileWidth;  // A tile's products may run past the segment's end.

// Turns queries' products with the keys from `from` to `to` into weights, where they lie. In pairs, each weight takes in
// its value's scale. Each pass ends in a slow sum across lanes, so it is made for all the rows before the next begins.
template <typename Element>
__attribute__((noinline)) void weigh(const PagedAttention& a, const Query* queries, int64_t count, const Segment<Element>& segment,
                                     int64_t from, int64_t to, float* __restrict rows, Partial* __restrict partials, BlockPrefetcher& shared) {
  constexpr bool kPairs = kIsPair<Element>;
  const int64_t size = partial_size(a.depth);
  auto each_key = [&](auto body) INLINED {
    if (to - from == kSegment) {
      UNROLL for (int64_t k = 0; k < kSegment; k += kLanes) body(k);
    } else {
      for (int64_t k = from; k < to; k += kLanes) body(k);
    }
  };
  for (int64_t r = 0; r < count; ++r) {
    float* row = rows + r * kRow;
    const Query& query = queries[r];
    const int32_t first = max(query.first - segment.start, from), last = min(query.last - segment.start, to - 1);
    const bool is_plain = !query.bias && first == from && last == to - 1;
    Floats best = splat(kHidden);
    each_key([&](int64_t k) INLINED {
      Floats product = load(row + k);
      if constexpr (kPairs) store(row + k, product *= load(segment.key_scales + k));
      best = max(product, best);
    });
    if (!is_plain) {
      for (int64_t k = first; query.bias && k <= last; ++k)
        row[k] += query.bias[min(query.last - segment.start - k, a.reach)] * (1 / query.scale);
      best = splat(kHidden);
      for (int64_t k = from; k < to; k += kLanes) {
        const Ints keys = lane_numbers() + int32_t(k);
        store(row + k, (keys >= first) & (keys <= last) ? load(row + k) : splat(-__builtin_inff()));
        best = max(load(row + k), best);
      }
    }
    partials[r * size].best = largest(best);
  }
  BlockPrefetcher prefetcher = shared;
  for (int64_t r = 0; r < count; ++r) {
    float* row = rows + r * kRow;
    const float best = partials[r * size].best, to_base_2 = queries[r].scale * kLog2E;
    Floats weights = {}, scaled = {};
    each_key([&](int64_t k) INLINED {
      prefetcher.some();
      const Floats weight = exp2((load(row + k) - best) * to_base_2);
      weights = multiply_add(weight, splat(1), weights);  // Spelled out, so that both loops round alike.
      if constexpr (kPairs) scaled = multiply_add(weight, load(segment.value_scales + k), scaled);
      store(row + k, kPairs ? weight * load(segment.value_scales + k) : weight);
    });
    const Four sums = sum4(weights, scaled, weights, scaled);
    partials[r * size].total = sums[0], partials[r * size].unit = kPairs ? (sums[1] + 1e-30f) * (1 / kPairLength) : 1;
  }
  shared = prefetcher;
  for (int64_t r = 0; kPairs && r < count; ++r) {
    float* row = rows + r * kRow;
    const float factor = 1 / partials[r * size].unit;
    each_key([&](int64_t k) INLINED { store(reinterpret_cast<char*>(row) + 2 * k, to_int16(load(row + k) * factor)); });
  }
}

// Writes a partial result for each of up to kTileRows queries, which lie `stride` elements apart in `vectors`.
template <typename Element>
void attend_segment(const PagedAttention& a, const Query* queries, int64_t count, const Element* vectors, int64_t stride,
                    const Segment<Element>& segment, Partial* partials, BlockPrefetcher& prefetcher) {
  constexpr int64_t kPacked = kPack<Element>, kStepsAPage = kPageTokens / kPacked;
  int64_t from = kSegment, end = 0;
  for (int64_t r = 0; r < count; ++r) from = min(from, queries[r].first - segment.start), end = max(end, queries[r].last + 1 - segment.start);
  from = max(from, 0) / kPageTokens * kPageTokens, end = min(end, kSegment);
  const int64_t to = ceil_div(end, kLanes) * kLanes, depth = a.depth, size = partial_size(depth);
  if (from >= end) {
    for (int64_t r = 0; r < count; ++r) partials[r * size].total = 0;
    return;
  }

  alignas(64) float rows[kTileRows * kRow];
  for (int64_t k = from; k < to; k += kTileWidth) {
    const Element* keys[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const int64_t key = min(k + v * kLanes, to - kLanes);
      keys[v] = segment.keys[key / kPageTokens] + key % kPageTokens;
    }
    auto channel = [&](int64_t step, int v) INLINED { return keys[v] + step * kPageTokens; };
    with_constant<kTileRows>(count, [&](auto n) INLINED {
      multiply<n.value>(vectors, stride, 0, depth / kPacked, channel, rows + k, kRow, prefetcher);
    });
  }
  weigh(a, queries, count, segment, from, to, rows, partials, prefetcher);
  for (int64_t d = 0; d < depth; d += kTileWidth) {
    // A last vector may run on into the next token's channels, or the keys. Those sums are never used.
    int64_t channels[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) channels[v] = min(d + v * kLanes, (depth - 1) / kLanes * kLanes);
    auto value = [&](uint64_t step, int v) INLINED { return segment.values[step / kStepsAPage] + step % kStepsAPage * depth + channels[v]; };
    with_constant<kTileRows>(count, [&](auto n) INLINED {
      multiply<n.value>(reinterpret_cast<const Element*>(rows), kRow, from / kPacked, ceil_div(end, kPacked), value,
                        partials->sums() + d, size * 16, prefetcher);
    });
  }
}

// A partial result with a total of zero is of no key.
__attribute__((noinline)) void merge(Partial& into, const Partial& next, const Query& query, int64_t depth) {
  if (next.total == 0) return;
  if (into.total == 0) {
    into = {next.best, next.total, 1};
    for (int64_t d = 0; d < depth; d += kLanes) store(into.sums() + d, load(next.sums() + d) * next.unit);
    return;
  }
  const float best = next.best > into.best ? next.best : into.best, to_base_2 = query.scale * kLog2E;
  const Floats lower = exp2(splat(-__builtin_fabsf(into.best - next.best) * to_base_2));
  const Floats kept = into.best < best ? lower : splat(1), added = into.best < best ? splat(1) : lower;
  into = {best, into.total * kept[0] + next.total * added[0], 1};
  for (int64_t d = 0; d < depth; d += kLanes)
    store(into.sums() + d, multiply_add(load(into.sums() + d), kept, load(next.sums() + d) * (added * next.unit)));
}

}  // namespace
}  // namespace jaxformers
