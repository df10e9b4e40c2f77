// A quick check that other quantized products give the same bits as the usual ones, and are faster.
#pragma once

#include <algorithm>
#include <chrono>
#include <random>
#include <vector>

#include "kernels.h"
#include "scratch.h"

namespace jaxformers {

class Trial final : private Workers {
 public:
  Trial() {
    std::minstd_rand random;
    for (float& x : x_) x = random() % 2001 * 1e-3f;
    for (uint8_t& value : values_) value = random();
  }

  bool prefers(const QuantizedProducts& rival, const QuantizedProducts& usual) const {
    const Int8Matrix int8{values_.data(), ones_.data(), {ones_.data(), ones_.data(), ones_.data()}};
    const Int4Matrix int4{values_.data(), short_ones_.data(), int8.smoothing};
    if (result(rival.int8, int8) != result(usual.int8, int8) || result(rival.int4, int4) != result(usual.int4, int4)) return false;
    // The best of a few turns, since the first use of a unit, or a stranger on this core, can only slow one.
    auto rivals = Duration::max(), usuals = Duration::max();
    for (int turn = 0; turn < 8; ++turn) {
      rivals = std::min(rivals, time(rival, int8));
      usuals = std::min(usuals, time(usual, int8));
    }
    return rivals < usuals;
  }

 private:
  using Duration = std::chrono::steady_clock::duration;
  // The rows end in a part-filled tile, and the inputs in half a block.
  static constexpr int64_t kRows = 59, kInputs = 2 * kBlock + kHalf, kOutputs = 6 * kPanel;

  template <typename Matrix>
  std::vector<float> result(void (*product)(const Product&, const Matrix&, const Workers&), const Matrix& w) const {
    std::vector<float> out(kRows * kOutputs);
    product({kRows, kInputs, kOutputs, x_.data(), nullptr, nullptr, Activation::kIdentity, out.data()}, w, *this);
    return out;
  }

  Duration time(const QuantizedProducts& products, const Int8Matrix& w) const {
    const auto start = std::chrono::steady_clock::now();
    result(products.int8, w);
    return std::chrono::steady_clock::now() - start;
  }

  int64_t count() const override { return 1; }
  void* scratch(size_t bytes, Use use) const override { return thread_scratch(bytes, use); }
  void run(int64_t tasks, int64_t, Task task, const void* closure) const override {
    for (int64_t index = 0; index < tasks; ++index) task(closure, index);
  }

  std::vector<float> x_ = std::vector<float>(kRows * kInputs), ones_ = std::vector<float>(3 * kOutputs, 1);
  std::vector<uint8_t> values_ = std::vector<uint8_t>(3 * kBlock * kOutputs);
  std::vector<uint16_t> short_ones_ = std::vector<uint16_t>(3 * kOutputs, 0x3f80);
};

}  // namespace jaxformers
