// Which keys a query sees. mask.py defines it. Queries and keys are counted through the whole batch.
#pragma once

#include "simd.h"

namespace jaxformers {
namespace {

// The keys of one row whose indices lie from `lowest` to `highest`.
struct View {
  int32_t row, lowest, highest;
};

INLINE View view_of(const Mask& mask, int64_t query) {
  const int64_t index = mask.query_indices[query], reach = mask.window ? mask.window - 1 : INT64_C(1) << 32;
  const int64_t lowest = max(index - reach, INT32_MIN), highest = min(mask.causal ? index : index + reach, INT32_MAX);
  return {mask.query_rows[query], int32_t(lowest), int32_t(highest)};
}

// A view that holds both of two in the same row.
INLINE View joined(View a, View b) { return {a.row, int32_t(min(a.lowest, b.lowest)), int32_t(max(a.highest, b.highest))}; }

// What both of them hold.
INLINE View common(View a, View b) { return {a.row, int32_t(max(a.lowest, b.lowest)), int32_t(min(a.highest, b.highest))}; }

INLINE bool sees(const Mask& mask, View view, int64_t key) {
  return mask.key_rows[key] == view.row && view.row >= 0 && view.lowest <= mask.key_indices[key] &&
         mask.key_indices[key] <= view.highest;
}

// Of a vector's worth of keys, for a query that is no padding.
INLINE Ints which_seen(const Mask& mask, View view, int64_t key) {
  const Ints rows = load<Ints>(mask.key_rows + key), indices = load<Ints>(mask.key_indices + key);
  return (rows == view.row) & (view.lowest <= indices) & (indices <= view.highest);
}
INLINE bool sees_any(const Mask& mask, View view, int64_t key) { return any(which_seen(mask, view, key)); }
INLINE bool sees_all(const Mask& mask, View view, int64_t key) { return !any(~which_seen(mask, view, key)); }

// Writes the keys that one query sees to `places`, in order, and returns how many.
INLINE int64_t list_keys(const Attention& a, int64_t query, int64_t* places) {
  const View view = view_of(a.mask, query);
  const int64_t first = query / a.queries * a.keys;
  int64_t count = 0;
  for (int64_t key = first; key < first + a.keys; ++key)
    if (sees(a.mask, view, key)) places[count++] = key;
  return count;
}

// Consecutive queries of one row, and the range of keys that any of them sees.
struct QueryBlock {
  int64_t first, count, key, key_end;
  View seen_by_all;
};

// Cuts the queries into blocks, and returns how many. A block holds one row, so that it pays for no other
// row's keys, and never multiplies another row's NaN by zero. Under a relative bias its indices are consecutive.
int64_t plan_blocks(const Attention& a, int64_t widest, QueryBlock* blocks) {
  const int32_t *rows = a.mask.query_rows, *indices = a.mask.query_indices;
  int64_t count = 0;
  for (int64_t query = 0; query < a.batch * a.queries; query += blocks[count++].count) {
    const int64_t most = min(widest, a.queries - query % a.queries);
    View view = view_of(a.mask, query), seen_by_all = view;
    int64_t size = 1;
    for (; size < most && rows[query + size] == view.row; ++size) {
      if (a.bias && view.row >= 0 && indices[query + size] != indices[query] + size) break;
      view = joined(view, view_of(a.mask, query + size));
      seen_by_all = common(seen_by_all, view_of(a.mask, query + size));
    }
    int64_t key = query / a.queries * a.keys, key_end = view.row < 0 ? key : key + a.keys;
    while (key + kLanes <= key_end && !sees_any(a.mask, view, key)) key += kLanes;
    while (key + kLanes <= key_end && !sees_any(a.mask, view, key_end - kLanes)) key_end -= kLanes;
    while (key < key_end && !sees(a.mask, view, key)) ++key;
    while (key < key_end && !sees(a.mask, view, key_end - 1)) --key_end;
    blocks[count] = {query, size, key, key_end, seen_by_all};
  }
  return count;
}

}  // namespace
}  // namespace jaxformers
