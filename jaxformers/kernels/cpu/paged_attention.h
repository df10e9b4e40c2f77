// Paged attention: the step's keys and values are written, and then its queries are shared out as tasks.
#pragma once

#include "attend_segment.h"

namespace jaxformers {
namespace {

// Consecutive tokens of one sequence, and some or all of the segments that they see. It is a task for each key head.
struct Span {
  int64_t token, count;
  int64_t first_key, last_key;  // Of all that the tokens see.
  int64_t segment, segment_end;
  int64_t partials;  // Where those of the tokens' first segment go, if their keys are split among spans. Otherwise -1.
};

INLINE int64_t last_key_of(const PagedAttention& a, int64_t token) { return min(max(a.indices[token], 0), a.entries * kPageTokens - 1); }
INLINE int64_t first_key_of(const PagedAttention& a, int64_t token) { return a.window ? max(last_key_of(a, token) - a.window + 1, 0) : 0; }

// Calls take(span) for each, and returns how many partial results the split ones have.
template <typename Take>
int64_t each_span(const PagedAttention& a, int64_t tokens, Take take) {
  constexpr int64_t kMostQueries = 48, kMostSplitQueries = 16, kSegmentsASplit = 4;
  const int64_t group = a.heads / a.kv_heads;
  int64_t partials = 0;
  for (int64_t token = 0, count; token < tokens; token += count) {
    int64_t first = first_key_of(a, token), last = last_key_of(a, token);
    for (count = 1; count * group < kMostQueries && token + count < tokens && a.starts[token + count] == a.starts[token]; ++count)
      first = min(first, first_key_of(a, token + count)), last = max(last, last_key_of(a, token + count));
    if (a.starts[token] < 0) continue;
    const int64_t segment = first / kSegment, end = last / kSegment + 1;
    if (count * group > kMostSplitQueries || end - segment <= kSegmentsASplit) {
      take(Span{token, count, first, last, segment, end, -1});
      continue;
    }
    for (int64_t at = segment; at < end; at += kSegmentsASplit) take(Span{token, count, first, last, at, min(at + kSegmentsASplit, end), partials});
    partials += (end - segment) * count * a.heads;
  }
  return partials;
}

// The `row`th of a span's queries that share a key head: its token, and its head.
struct QueryPlace {
  int64_t token, head;
};

INLINE QueryPlace place_of(const PagedAttention& a, const Span& span, int64_t kv_head, uint32_t row) {
  const uint32_t group = a.heads / a.kv_heads;
  return {span.token + row / group, kv_head * group + row % group};
}

template <typename Element>
Query read_query(const PagedAttention& a, QueryPlace place, int64_t kv_head, Element* vector) {
  const float* x = a.query.data + (place.token * a.kv_heads + kv_head) * a.query.step + (place.head - kv_head * (a.heads / a.kv_heads)) * a.depth;
  const float scale = kIsPair<Element> ? pair_scale(x, a.depth) : 1;
  each_vector(a.depth, [&](int64_t d, int64_t count) INLINED {
    if constexpr (kIsPair<Element>) store(vector + d / 2, to_int16(load(x + d, count) * (1 / scale)));
    else store(vector + d, load(x + d, count));
  });
  const float* bias = a.bias ? a.bias + place.head * (2 * a.reach + 1) + a.reach : nullptr;
  return {first_key_of(a, place.token), last_key_of(a, place.token), bias, scale * a.scale};
}

// Calls take(place in the segment, block) for each of the segment's pages that the span sees.
template <typename Element, typename Take>
INLINE void each_block(const PagedAttention& a, const Span& span, int64_t kv_head, int64_t segment, Take take) {
  const int64_t first = segment * kSegmentPages, last = min(first + kSegmentPages - 1, span.last_key / kPageTokens);
  for (int64_t number = max(first, span.first_key / kPageTokens); number <= last; ++number)
    take(number - first, block_of<Element>(a, a.starts[span.token], number, kv_head));
}

template <typename Element>
void read_segment(const PagedAttention& a, const Span& span, int64_t kv_head, int64_t number, Segment<Element>& segment) {
  segment.start = number * kSegment;
  each_block<Element>(a, span, kv_head, number, [&](int64_t page, Block<Element> block) INLINED {
    segment.keys[page] = block.keys, segment.values[page] = block.values;
    for (int64_t slot = 0; kIsPair<Element> && slot < kPageTokens; slot += kLanes) {
      // Past the last key lies whatever the page's last owner left.
      const int64_t k = page * kPageTokens + slot;
      const Ints is_written = lane_numbers() <= int32_t(min(span.last_key - segment.start - k, kLanes));
      store(segment.key_scales + k, load(block.key_scales + slot));
      store(segment.value_scales + k, is_written ? load(block.value_scales + slot) : Floats{});
    }
  });
}

INLINE void write_result(const PagedAttention& a, QueryPlace place, const Partial& whole) {
  float* out = a.out + (place.token * a.heads + place.head) * a.depth;
  each_vector(a.depth, [&](int64_t d, int64_t count) INLINED { store(out + d, load(whole.sums() + d) * (1 / whole.total), count); });
}

// One thread's room for a span's queries and their results so far.
template <typename Element>
struct Room {
  Room(const PagedAttention& a, const Span& span, int64_t kv_head, const Workers& workers)
      : rows(span.count * a.heads / a.kv_heads), size(partial_size(a.depth)), stride(ceil_div(a.depth, 16) * 16) {
    const int64_t partials = (rows + kTileRows) * size;
    wholes = static_cast<Partial*>(workers.scratch(partials * sizeof(Partial) + rows * (stride * sizeof(Element) + sizeof(Query))));
    tile = wholes + rows * size;
    vectors = reinterpret_cast<Element*>(wholes + partials);
    queries = reinterpret_cast<Query*>(vectors + rows * stride);
    for (int64_t row = 0; row < rows; ++row) {
      queries[row] = read_query(a, place_of(a, span, kv_head, row), kv_head, vectors + row * stride);
      wholes[row * size].total = 0;
    }
  }

  // Where a split span keeps a segment's partial results.
  Partial* kept(const PagedAttention& a, const Span& span, int64_t kv_head, int64_t segment, Partial* all) const {
    return all + (span.partials + ((segment - span.first_key / kSegment) * a.kv_heads + kv_head) * rows) * size;
  }

  const int64_t rows, size, stride;
  Partial *wholes, *tile;
  Element* vectors;
  Query* queries;
};

// `next` is the span of the task after this one, if there is one.
template <typename Element>
void attend_span(const PagedAttention& a, const Span& span, int64_t kv_head, const Span* next, Partial* kept, const Workers& workers) {
  const Room<Element> room(a, span, kv_head, workers);
  Segment<Element> segment;
  for (int64_t number = span.segment; number < span.segment_end; ++number) {
    const void* ahead[kSegmentPages];
    int64_t count = 0;
    auto note = [&](int64_t, Block<Element> block) INLINED {
      ahead[count++] = block.values;
      if constexpr (kIsPair<Element>) __builtin_prefetch(block.key_scales), __builtin_prefetch(block.value_scales);
    };
    if (number + 1 < span.segment_end) each_block<Element>(a, span, kv_head, number + 1, note);
    else if (next) each_block<Element>(a, *next, (kv_head + 1) % a.kv_heads, next->segment, note);
    BlockPrefetcher prefetcher(ahead, count, 2 * kPageTokens * a.depth * sizeof(float) / kPack<Element>);

    read_segment(a, span, kv_head, number, segment);
    for (int64_t row = 0; row < room.rows; row += kTileRows) {
      const int64_t rows = min(kTileRows, room.rows - row);
      Partial* partials = span.partials < 0 ? room.tile : room.kept(a, span, kv_head, number, kept) + row * room.size;
      attend_segment(a, room.queries + row, rows, room.vectors + row * room.stride, room.stride, segment, partials, prefetcher);
      for (int64_t r = 0; span.partials < 0 && r < rows; ++r)
        merge(room.wholes[(row + r) * room.size], partials[r * room.size], room.queries[row + r], a.depth);
    }
  }
  for (int64_t row = 0; span.partials < 0 && row < room.rows; ++row) write_result(a, place_of(a, span, kv_head, row), room.wholes[row * room.size]);
}

// For the first of the spans among which some tokens' keys were split.
template <typename Element>
void merge_spans(const PagedAttention& a, const Span& span, int64_t kv_head, Partial* kept, const Workers& workers) {
  const Room<Element> room(a, span, kv_head, workers);
  for (int64_t number = span.segment; number <= span.last_key / kSegment; ++number)
    for (int64_t row = 0; row < room.rows; ++row)
      merge(room.wholes[row * room.size], room.kept(a, span, kv_head, number, kept)[row * room.size], room.queries[row], a.depth);
  for (int64_t row = 0; row < room.rows; ++row) write_result(a, place_of(a, span, kv_head, row), room.wholes[row * room.size]);
}

template <typename Element>
void paged_attention_in(const PagedAttention& a, const Workers& workers) {
  int64_t tokens = a.tokens;
  while (tokens && a.starts[tokens - 1] < 0) --tokens;
  if (a.key.data) write_pages<Element>(a, tokens, workers);
  if (!a.query.data) return;
  for (int64_t token = 0; token < a.tokens; ++token)
    if (a.starts[token] < 0) __builtin_memset(a.out + token * a.heads * a.depth, 0, a.heads * a.depth * sizeof(float));

  int64_t count = 0, keys = 0;
  const int64_t partials = each_span(a, tokens, [&](Span span) { ++count, keys += span.count * (span.segment_end - span.segment) * kSegment; });
  const int64_t kept_size = partials * partial_size(a.depth);
  auto* kept = static_cast<Partial*>(workers.scratch(kept_size * sizeof(Partial) + count * sizeof(Span), Workers::kForAllTasks));
  Span *spans = reinterpret_cast<Span*>(kept + kept_size), *end = spans;
  each_span(a, tokens, [&](Span span) { *end++ = span; });

  const int64_t tasks = count * a.kv_heads;
  parallel(workers, tasks, keys * a.heads * a.depth, [&](int64_t task) {
    const Span* next = task + 1 < tasks ? spans + (task + 1) / a.kv_heads : nullptr;
    attend_span<Element>(a, spans[task / a.kv_heads], task % a.kv_heads, next, kept, workers);
  });
  parallel(workers, partials ? tasks : 0, partials * a.depth, [&](int64_t task) {
    const Span& span = spans[task / a.kv_heads];
    if (span.partials >= 0 && span.segment == span.first_key / kSegment) merge_spans<Element>(a, span, task % a.kv_heads, kept, workers);
  });
}

void paged_attention(const PagedAttention& a, const Workers& workers) {
  (a.scales ? paged_attention_in<Pair> : paged_attention_in<float>)(a, workers);
}

}  // namespace
}  // namespace jaxformers
