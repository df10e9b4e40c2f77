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

INLINE bool sees(const Mask& mask, View view, int64_t key) {
  return mask.key_rows[key] == view.row && view.row >= 0 && view.lowest <= mask.key_indices[key] &&
         mask.key_indices[key] <= view.highest;
}

// Writes the keys that one query sees to `places`, in order, and returns how many.
INLINE int64_t list_keys(const Attention& a, int64_t query, int64_t* places) {
  const View view = view_of(a.mask, query);
  const int64_t first = query / a.queries * a.keys, beams = a.mask.ancestry ? a.queries : 1, length = a.keys / beams;
  int64_t count = 0;
  for (int64_t index = 0; index < length; ++index) {
    const int64_t beam = a.mask.ancestry ? a.mask.ancestry[query * length + index] : 0;
    const int64_t key = first + index * beams + beam;
    if (0 <= beam && beam < beams && sees(a.mask, view, key)) places[count++] = key;
  }
  return count;
}

}  // namespace
}  // namespace jaxformers
