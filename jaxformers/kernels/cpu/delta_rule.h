// The gated delta rule, a token at a time. A task is one key head of one sequence, whose matrices stay in the cache.
#pragma once

#include "activations.h"
#include "layer_norm.h"

namespace jaxformers {
namespace {

INLINE Floats silu(Floats x) { return damped(x, -kLog2E * x); }

INLINE float dot(const float* a, const float* b, int64_t size) {
  Floats sum = {};
  each_vector(size, [&](int64_t at, int64_t count) INLINED { sum += load(a + at, count) * load(b + at, count); });
  return total(sum);
}

INLINE void to_length(float length, float* x, int64_t size) {
  const float factor = length / __builtin_sqrtf(dot(x, x, size) + 1e-6f);
  each_vector(size, [&](int64_t at, int64_t count) INLINED { store(x + at, load(x + at, count) * factor, count); });
}

class DeltaHead {
 public:
  DeltaHead(const DeltaRule& d, int64_t head, const Workers& workers)
      : d_(d), head_(head), channels_(2 * d.key_depth + d.group * d.value_depth), matrix_(d.key_depth * d.value_depth),
        history_size_((d.taps - 1) * channels_) {
    spare_ = static_cast<float*>(workers.scratch((d.group * matrix_ + (2 * d.taps + 1) * channels_ + d.value_depth) * sizeof(float)));
    window_ = spare_ + d.group * matrix_, filters_ = window_ + d.taps * channels_;
    mixed_ = filters_ + d.taps * channels_, change_ = mixed_ + channels_;
    for (int64_t channel = 0; channel < channels_; ++channel)
      for (int64_t tap = 0; tap < d.taps; ++tap) filters_[tap * channels_ + channel] = d.filters[(head * channels_ + channel) * d.taps + tap];
  }

  // From a sequence's first token up to the next one's.
  void run(int64_t token, int64_t end) {
    const int64_t matrices = d_.group * matrix_;
    const float* before = spare_;
    if (d_.reads[token] >= 0) {
      before = slot(d_.reads[token]);
      __builtin_memcpy(window_, before + matrices, history_size_ * sizeof(float));
    } else {
      __builtin_memset(spare_, 0, (matrices + history_size_) * sizeof(float));
    }
    for (; token < end; ++token) {
      if (d_.reads[token] == kPadding) continue;
      convolve(token);
      float* after = d_.writes[token] >= 0 ? slot(d_.writes[token]) : spare_;
      for (int64_t own = 0; own < d_.group; ++own) advance(token, own, before + own * matrix_, after + own * matrix_);
      if (after != spare_) __builtin_memcpy(after + matrices, window_, history_size_ * sizeof(float));
      before = after;
    }
  }

 private:
  float* slot(int32_t number) const { return d_.states + number * d_.slot_size + head_ * (d_.group * matrix_ + history_size_); }

  // Leaves the token's query, key and values in `mixed_`.
  void convolve(int64_t token) {
    __builtin_memcpy(window_ + history_size_, d_.qkv + (token * d_.kv_heads + head_) * channels_, channels_ * sizeof(float));
    each_vector(channels_, [&](int64_t at, int64_t count) INLINED {
      Floats sum = {};
      for (int64_t tap = 0; tap < d_.taps; ++tap) sum += load(window_ + tap * channels_ + at, count) * load(filters_ + tap * channels_ + at, count);
      store(mixed_ + at, silu(sum), count);
    });
    __builtin_memmove(window_, window_ + channels_, history_size_ * sizeof(float));
    to_length(1 / __builtin_sqrtf(d_.key_depth), mixed_, d_.key_depth);
    to_length(1, mixed_ + d_.key_depth, d_.key_depth);
  }

  // One pass reads the old matrix with the key and with the query, and a second writes the new one.
  void advance(int64_t token, int64_t own, const float* before, float* after) {
    const int64_t depth = d_.value_depth, key_head = token * d_.kv_heads + head_, head = head_ * d_.group + own;
    const float *query = mixed_, *key = mixed_ + d_.key_depth, *value = key + d_.key_depth + own * depth;
    const float *rates = d_.rates + key_head * 2 * d_.group + own, *gate = d_.gate + (key_head * d_.group + own) * depth;
    const float logit = rates[d_.group] + d_.decay_bias[head], speed = logit > 20 ? logit : __builtin_log1pf(__builtin_expf(logit));
    const float decay = __builtin_expf(-__builtin_expf(d_.log_decay[head]) * speed), strength = 1 / (1 + __builtin_expf(-rates[0]));
    float *out = d_.out + (key_head * d_.group + own) * depth, *change = change_;

    __builtin_memset(change, 0, depth * sizeof(float)), __builtin_memset(out, 0, depth * sizeof(float));
    for (int64_t row = 0; row < d_.key_depth; row += 4)
      with_constant<4>(d_.key_depth - row, [&](auto rows) INLINED {
        Floats keys[rows.value], queries[rows.value];
        UNROLL for (int r = 0; r < rows.value; ++r) keys[r] = splat(key[row + r]), queries[r] = splat(query[row + r]);
        each_vector(depth, [&](int64_t at, int64_t count) INLINED {
          Floats held = load(change + at, count), read = load(out + at, count);
          UNROLL for (int r = 0; r < rows.value; ++r) {
            const Floats entries = load(before + (row + r) * depth + at, count);
            held += keys[r] * entries, read += queries[r] * entries;
          }
          store(change + at, held, count), store(out + at, read, count);
        });
      });
    const float overlap = dot(query, key, d_.key_depth);
    each_vector(depth, [&](int64_t at, int64_t count) INLINED {
      const Floats step = strength * (load(value + at, count) - decay * load(change + at, count));
      store(change + at, step, count), store(out + at, decay * load(out + at, count) + overlap * step, count);
    });
    for (int64_t row = 0; row < d_.key_depth; ++row) {
      const float weight = key[row];
      each_vector(depth, [&](int64_t at, int64_t count) INLINED {
        store(after + row * depth + at, decay * load(before + row * depth + at, count) + weight * load(change + at, count), count);
      });
    }
    normalize_row({1, depth, out, nullptr, d_.scale, nullptr, d_.epsilon, false, out}, 0);
    each_vector(depth, [&](int64_t at, int64_t count) INLINED { store(out + at, load(out + at, count) * silu(load(gate + at, count)), count); });
  }

  const DeltaRule& d_;
  const int64_t head_, channels_, matrix_, history_size_;
  float *spare_, *window_, *filters_, *mixed_, *change_;
};

void delta_rule(const DeltaRule& d, const Workers& workers) {
  int64_t* firsts = static_cast<int64_t*>(workers.scratch((d.tokens + 1) * sizeof(int64_t), Workers::kForAllTasks));
  const int64_t width = d.kv_heads * d.group * d.value_depth;
  int64_t sequences = 0;
  for (int64_t token = 0; token < d.tokens; ++token) {
    if (d.reads[token] == kPadding) __builtin_memset(d.out + token * width, 0, width * sizeof(float));
    else if (d.reads[token] != kContinues || !sequences) firsts[sequences++] = token;
  }
  firsts[sequences] = d.tokens;
  parallel(workers, d.kv_heads * sequences, 4 * d.tokens * width * d.key_depth, [&](int64_t task) {
    DeltaHead(d, task / sequences, workers).run(firsts[task % sequences], firsts[task % sequences + 1]);
  });
}

}  // namespace
}  // namespace jaxformers
