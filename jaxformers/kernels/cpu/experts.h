// Routing rows to their experts, each of which is then an ordinary product. Nothing here depends on the instruction set.
#pragma once

#include <cstring>
#include <vector>

#include "kernels.h"
#include "scratch.h"

namespace jaxformers {

// See experts.py. `chosen` is [rows, each], and `out` [rows, each, outputs].
struct Routing {
  int64_t rows, each, experts, inputs, outputs;
  const float* x;
  const int32_t* chosen;
  float* out;
};

class ThisThreadAlone final : public Workers {
 public:
  int64_t count() const override { return 1; }
  void run(int64_t tasks, int64_t, Task task, const void* closure) const override {
    for (int64_t index = 0; index < tasks; ++index) task(closure, index);
  }
  void* scratch(size_t bytes, Use use) const override { return thread_scratch(bytes, use); }
};

// `multiply(product, expert, workers)` runs one expert.
template <typename Multiply>
void route(const Routing& r, const Workers& workers, const Multiply& multiply) {
  std::vector<std::vector<int64_t>> pairs(r.experts);
  std::vector<int32_t> active;
  for (int64_t pair = 0; pair < r.rows * r.each; ++pair) {
    const int32_t expert = r.chosen[pair];
    if (expert < 0 || expert >= r.experts) {
      std::memset(r.out + pair * r.outputs, 0, r.outputs * sizeof(float));
      continue;
    }
    if (pairs[expert].empty()) active.push_back(expert);
    pairs[expert].push_back(pair);
  }

  auto run_expert = [&](int32_t expert, const Workers& own_workers) {
    const std::vector<int64_t>& own = pairs[expert];
    const int64_t rows = own.size();
    thread_local std::vector<float> room;
    if (room.size() < size_t(rows * (r.inputs + r.outputs))) room.resize(rows * (r.inputs + r.outputs));
    float *x = room.data(), *out = x + rows * r.inputs;
    for (int64_t row = 0; row < rows; ++row) std::memcpy(x + row * r.inputs, r.x + own[row] / r.each * r.inputs, r.inputs * sizeof(float));
    multiply(Product{rows, r.inputs, r.outputs, x, nullptr, nullptr, Activation::kIdentity, out}, expert, own_workers);
    for (int64_t row = 0; row < rows; ++row) std::memcpy(r.out + own[row] * r.outputs, out + row * r.outputs, r.outputs * sizeof(float));
  };

  // Where the experts share out evenly, each thread reads whole matrices, and the threads meet once and not for each.
  const int64_t count = active.size(), threads = workers.count();
  if (threads == 1 || !count || (count % threads && count < 4 * threads)) {
    for (const int32_t expert : active) run_expert(expert, workers);
    return;
  }
  auto task = [&](int64_t index) { run_expert(active[index], ThisThreadAlone()); };
  workers.run(count, threads, [](const void* closure, int64_t index) { (*static_cast<const decltype(task)*>(closure))(index); }, &task);
}

}  // namespace jaxformers
