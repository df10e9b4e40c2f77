// The activation of one half of a product's outputs, times the other half.
#pragma once

#include "activations.h"

namespace jaxformers {
namespace {

void gate(const Gating& g, const Workers& workers) {
  constexpr int64_t kRows = 8;
  parallel(workers, ceil_div(g.rows, kRows), 2 * g.rows * g.groups * g.size, [&](int64_t task) {
    with_activation(g.activation, [&](auto activation) INLINED {
      for (int64_t group = task * kRows * g.groups; group < min((task + 1) * kRows, g.rows) * g.groups; ++group) {
        const float *gated = g.x + 2 * group * g.size, *plain = gated + g.size;
        each_vector(g.size, [&](int64_t at, int64_t count) INLINED {
          store(g.out + group * g.size + at, activation(load(gated + at, count)) * load(plain + at, count), count);
        });
      }
    });
  });
}

}  // namespace
}  // namespace jaxformers
