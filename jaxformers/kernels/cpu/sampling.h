// Choosing tokens from logits, a row at a time while it is in the second cache. sampling.py defines the result.
#pragma once

#include "activations.h"

namespace jaxformers {
namespace {

constexpr int64_t kShortlist = 64, kDrawBlock = 256;
constexpr float kNever = -__builtin_inff();

// The rest take rows that are padded to whole blocks of a draw.
INLINE int64_t copy_padded(const float* x, int64_t size, float less, float* to) {
  each_vector(size, [&](int64_t at, int64_t count) INLINED { store(to + at, load(x + at, count) - less); });
  for (; size % kDrawBlock; ++size) to[size] = kNever;
  return size;
}

INLINE float largest_of(const float* x, int64_t size) {
  Floats most[4] = {splat(kNever), splat(kNever), splat(kNever), splat(kNever)};
  for (int64_t at = 0; at < size; at += 4 * kLanes)
    UNROLL for (int v = 0; v < 4; ++v) most[v] = max(load(x + at + v * kLanes), most[v]);
  return largest(max(max(most[0], most[1]), max(most[2], most[3])));
}

template <typename Term>
INLINE float sum_of(const float* x, int64_t size, Term term) {
  Floats sums[4] = {};
  for (int64_t at = 0; at < size; at += 4 * kLanes)
    UNROLL for (int v = 0; v < 4; ++v) sums[v] += term(load(x + at + v * kLanes));
  return total(sums[0] + sums[1] + (sums[2] + sums[3]));
}

inline float logsumexp(const float* x, int64_t size) {
  const float most = largest_of(x, size), base = most > kNever ? most : 0;
  return base + __builtin_logf(sum_of(x, size, [&](Floats some) INLINED { return exp2((some - base) * kLog2E); }));
}

// Best first, and of equals the earliest.
inline void highest(const float* x, int64_t size, int64_t count, float* best, int32_t* ids) {
  auto insert = [&](int64_t id, int64_t place) INLINED {
    for (; place && best[place - 1] < x[id]; --place) best[place] = best[place - 1], ids[place] = ids[place - 1];
    best[place] = x[id], ids[place] = id;
  };
  for (int64_t id = 0; id < count; ++id) insert(id, id);
  for (int64_t at = count / kLanes * kLanes; count && at < size; at += kLanes)
    if (any(load(x + at) > best[count - 1]))
      for (int64_t id = max(at, count); id < at + kLanes; ++id)
        if (x[id] > best[count - 1]) insert(id, count - 1);
}

// Keeps the fewest of the largest weights whose `amount`s reach `needed`. The cut-off is found one bit at a time.
template <typename Amount>
INLINE void keep_largest(float* weights, int64_t size, float needed, Amount amount) {
  int32_t cutoff = 0;
  for (int32_t bit = 1 << 29; bit; bit >>= 1) {
    auto above = [&](Floats some) INLINED { return (Ints)some >= (cutoff | bit) ? amount(some) : Floats{}; };
    if (sum_of(weights, size, above) >= needed) cutoff |= bit;
  }
  for (int64_t at = 0; at < size; at += kLanes) store(weights + at, load<Ints>(weights + at) >= cutoff ? load(weights + at) : Floats{});
}

// The last entry of some weight that starts at or before `target`, which becomes how far into it that lies.
template <typename Weight>
INLINE int64_t locate(int64_t count, float& target, Weight weight_of) {
  int64_t found = 0;
  float start = 0, found_start = 0;
  for (int64_t at = 0; at < count && start <= target; ++at) {
    const float weight = weight_of(at);
    if (weight > 0) found = at, found_start = start;
    start += weight;
  }
  target -= found_start;
  return found;
}

// Turns scores into weights where they lie, and returns the place of the one that is drawn.
inline int64_t draw(float* x, int64_t size, int64_t padded, const SamplingSettings& s) {
  const float most = largest_of(x, padded), temperature = s.temperature > 1.2e-38f ? s.temperature : 1.2e-38f;
  for (int64_t at = 0; at < padded; at += kLanes) store(x + at, exp2((load(x + at) - most) / temperature * kLog2E));
  auto itself = [](Floats some) INLINED { return some; };
  if (s.top_k > 0 && s.top_k < size) keep_largest(x, padded, s.top_k, [](Floats) INLINED { return splat(1); });
  if (s.top_p < 1) keep_largest(x, padded, s.top_p * sum_of(x, padded, itself), itself);
  for (int64_t at = 0; at < padded; at += kLanes) store(x + at, load(x + at) >= s.min_p ? load(x + at) : Floats{});
  float target = s.uniform * sum_of(x, padded, itself);
  const int64_t first = kDrawBlock * locate(padded / kDrawBlock, target, [&](int64_t block) { return sum_of(x + block * kDrawBlock, kDrawBlock, itself); });
  return first + locate(kDrawBlock, target, [&](int64_t at) { return x[first + at]; });
}

inline void change(const Sampling& p, int64_t row, float* scores) {
  const SamplingSettings& s = p.settings[row];
  const float *ids = p.changes + row * 4 * p.room, *biases = ids + p.room, *seen = biases + p.room, *counts = seen + p.room;
  for (int64_t at = 0; s.is_forced && at < p.vocab; ++at) scores[at] = kNever;
  for (int64_t at = 0; at < p.room && ids[at] >= 0 && ids[at] < p.vocab; ++at) {
    float& score = scores[int64_t(ids[at])];
    score += biases[at];
    if (seen[at]) score = score < 0 ? score * s.repetition_penalty : score / s.repetition_penalty;
    if (counts[at]) score -= s.presence_penalty + s.frequency_penalty * counts[at];
    if (s.is_forced) score = 0;
  }
}

inline void forbid(const uint32_t* allowed, int64_t vocab, float* scores) {
  for (int64_t first = 0; first < vocab; first += 32)
    if (const uint32_t bits = allowed[first / 32]; ~bits)
      for (int64_t at = first; at < min(first + 32, vocab); ++at) scores[at] = bits >> (at - first) & 1 ? scores[at] : kNever;
}

inline void sample_row(const Sampling& p, int64_t row, const Workers& workers) {
  const SamplingSettings& s = p.settings[row];
  const float* logits = p.logits + row * p.vocab;
  int32_t *ids = p.ids + row * 2 * p.count, *top_ids = ids + p.count;
  float *best = p.values + row * 3 * p.count, *logprobs = best + p.count, *top = logprobs + p.count;
  __builtin_memset(ids, 0, 2 * p.count * sizeof(int32_t)), __builtin_memset(best, 0, 3 * p.count * sizeof(float));
  auto within_room = [&](float wanted) { return wanted >= 1 ? min(wanted < p.count ? wanted : p.count, p.vocab) : 0; };
  const int64_t candidates = within_room(s.candidates), alternatives = within_room(s.alternatives);
  if (!candidates) return;

  float* scores = static_cast<float*>(workers.scratch((p.vocab + kDrawBlock) * sizeof(float)));
  const int64_t padded = copy_padded(logits, p.vocab, 0, scores);
  const float all = logsumexp(scores, padded);
  highest(scores, padded, alternatives, top, top_ids);
  for (int64_t at = 0; at < alternatives; ++at) top[at] -= all;

  if (s.normalizes || p.scores != p.logits) copy_padded(p.scores + row * p.vocab, p.vocab, s.normalizes ? all : 0, scores);
  if (p.allowed) forbid(p.allowed + row * ((p.vocab + 31) / 32), p.vocab, scores);
  change(p, row, scores);
  highest(scores, padded, candidates, best, ids);
  if (s.renormalizes) {
    const float left = logsumexp(scores, padded);
    for (int64_t at = 0; at < candidates; ++at) best[at] -= left > -1e30f ? left : -1e30f;
  }
  if (s.draws && s.top_k <= kShortlist && p.vocab > kShortlist) {
    const int64_t size = min(candidates, kShortlist);
    ids[0] = ids[draw(scores, size, copy_padded(best, size, 0, scores), s)];
  } else if (s.draws) {
    ids[0] = draw(scores, p.vocab, padded, s);
  }
  for (int64_t at = 0; at < candidates; ++at) logprobs[at] = logits[ids[at]] - all;
}

void sample(const Sampling& p, const Workers& workers) {
  parallel(workers, p.rows, p.rows * p.vocab, [&](int64_t row) { sample_row(p, row, workers); });
}

}  // namespace
}  // namespace jaxformers
