// Runs one kernel of the tile code without XLA, for sanitizers and emulators.
// Usage: run_tiles KERNEL OUTPUT_COUNT NUMBER... -- FILE...   The result goes to standard output.
// Every buffer has its exact size, so that a sanitizer sees any access past its end.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "kernels.h"

using namespace jaxformers;

struct OneThread final : Workers {
  int64_t count() const override { return 3; }
  void run(int64_t tasks, int64_t, Task task, const void* closure) const override {
    while (tasks--) task(closure, tasks);
  }
  void* scratch(size_t bytes, Use use) const override {
    std::free(memory[use]);
    if (posix_memalign(&memory[use], 64, bytes)) std::abort();
    return memory[use];
  }
  ~OneThread() { std::free(memory[0]), std::free(memory[1]); }
  mutable void* memory[2] = {};
};

int main(int count, char** arguments) {
  const std::string kernel = arguments[1];
  std::vector<float> out(std::atoll(arguments[2]));
  std::vector<double> n;
  int at = 3;
  while (std::string(arguments[at]) != "--") n.push_back(std::atof(arguments[at++]));
  std::vector<std::vector<uint8_t>> files;
  while (++at < count) {
    FILE* file = std::fopen(arguments[at], "rb");
    std::fseek(file, 0, SEEK_END);
    auto& bytes = files.emplace_back(std::ftell(file));
    std::rewind(file);
    if (!bytes.empty() && !std::fread(bytes.data(), bytes.size(), 1, file)) return 1;
    std::fclose(file);
  }
  auto floats = [&](int index) { return reinterpret_cast<const float*>(files[index].data()); };
  auto ints = [&](int index) { return reinterpret_cast<const int32_t*>(files[index].data()); };
  auto size = [&](int index) { return static_cast<int64_t>(n[index]); };

  const OneThread workers;
#if defined(AMX)
  const Kernels kernels{"amx", amx_products};
#else
  const Kernels& kernels = INSTRUCTION_SET;
#endif
  if (kernel == "attention") {
    // batch, queries, keys, heads, kv_heads, depth, scale, causal, window, then whether each operand is joined, then coarse
    const int64_t group = size(3) / size(4), depth = size(5);
    auto heads = [&](int index, int64_t start, int64_t parts) {
      return size(9 + index) ? Heads{floats(index) + start * depth, (group + 2) * depth} : Heads{floats(index), parts * depth};
    };
    const Mask mask{ints(3), ints(4), ints(5), ints(6), n[7] != 0, int32_t(n[8])};
    kernels.attention({size(0), size(1), size(2), size(3), size(4), depth, heads(0, 0, group), heads(1, group, 1),
                       heads(2, group + 1, 1), mask, floats(7), int64_t(files[7].size() / sizeof(float)) / size(3) / 2, float(n[6]), n[12] != 0, out.data()}, workers);
  } else if (kernel == "paged_attention") {
    // tokens, heads, depth, kv_heads, pages, layers, scale, window
    const int64_t depth = size(2), reach = files[8].size() / sizeof(float) / size(1) / 2, entries = files[5].size() / sizeof(int32_t);
    kernels.paged_attention({size(0), size(1), size(3), depth, {floats(2), size(1) / size(3) * depth}, {floats(3), depth}, {floats(4), depth},
                             size(4), size(5), 1, files[0].data(), reinterpret_cast<float*>(files[1].data()), entries, ints(5), ints(6),
                             ints(7), int32_t(n[7]), floats(8), reach, float(n[6]), out.data()}, workers);
  } else if (kernel == "sample") {
    // rows, vocab, room, count. Each row of the result has the values, and then the ids.
    const int64_t rows = size(0), each = size(3);
    std::vector<int32_t> ids(rows * 2 * each);
    std::vector<float> values(rows * 3 * each);
    kernels.sample({rows, size(1), size(2), each, floats(0), floats(0), floats(1), reinterpret_cast<const SamplingSettings*>(floats(2)),
                    ids.data(), values.data(), reinterpret_cast<const uint32_t*>(ints(3))}, workers);
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t at = 0; at < 5 * each; ++at)
        out[row * 5 * each + at] = at < 3 * each ? values[row * 3 * each + at] : ids[row * 2 * each + at - 3 * each];
  } else if (kernel == "layer_norm") {
    kernels.layer_norm({size(0), size(1), floats(0), floats(3), floats(1), floats(2), float(n[2]), n[3] != 0, out.data(),
                        float(n[4]), n[5] != 0}, workers);
  } else if (kernel == "gate") {
    kernels.gate({size(0), size(1), size(2), floats(0), Activation(size(3)), out.data()}, workers);
  } else if (kernel == "rotate_heads") {
    kernels.rotate_heads({size(0), size(1), size(2), size(3), size(4), floats(0), floats(1), floats(2), floats(3), floats(files.size() - 1),
                          float(n[5]), out.data(), float(n[6])}, workers);
  } else if (kernel == "delta_rule") {
    // tokens, kv_heads, group, key depth, value depth, taps, state size. It runs the second of two layers, whose states end the result.
    const int64_t layer = size(1) * size(6), results = size(0) * size(1) * size(2) * size(4);
    float* states = reinterpret_cast<float*>(files[0].data());
    kernels.delta_rule({size(0), size(1), size(2), size(3), size(4), size(5), floats(1), floats(2), floats(3), ints(8), ints(9), floats(4),
                        floats(5), floats(6), floats(7), 1e-3f, states + layer, 2 * layer, out.data()}, workers);
    for (size_t i = results; i < out.size(); ++i) out[i] = states[i - results];
  } else if (kernel == "int8_rows") {
    kernels.int8_rows({size(0), size(1), size(2), ints(5), files[0].data(), floats(1), floats(3), out.data()}, workers);
  } else {
    const Product p{size(0), size(1), size(2), floats(0), floats(files.size() - 2), floats(files.size() - 1), Activation(size(3)), out.data()};
    auto smoothing = [&] { return Smoothing{floats(3), floats(4), floats(5)}; };
    if (kernel == "int8") kernels.quantized.int8(p, {files[1].data(), floats(2), smoothing()}, workers);
    else if (kernel == "int4") kernels.quantized.int4(p, {files[1].data(), (const uint16_t*)floats(2), smoothing()}, workers);
    else kernels.float_product(p, files[1].data(), FloatType(size(4)), workers);
  }
  std::fwrite(out.data(), sizeof(float), out.size(), stdout);
}
