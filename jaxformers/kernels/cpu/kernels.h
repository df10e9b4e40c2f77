// What the tile code offers. It knows nothing of XLA, and trusts the sizes it is given.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxformers {

// int8.py and int4.py describe the layouts of the quantized matrices.
constexpr int64_t kPanel = 64;
constexpr int64_t kBlock = 128, kHalf = kBlock / 2;
// What each four-bit code stands for, plus 128.
constexpr uint8_t kInt4Levels[16] = {1, 32, 53, 70, 84, 97, 110, 122, 134, 146, 159, 172, 186, 203, 224, 255};

enum class Activation : int32_t { kIdentity, kRelu, kGelu, kGeluTanh, kSilu };
enum class FloatType : int32_t { kFloat32, kBfloat16, kFloat16 };

// What every product has: out = activation(x @ weight.T + bias) + residual.
struct Product {
  int64_t rows, inputs, outputs;
  const float* x;
  const float *bias, *residual;  // Either may be null.
  Activation activation;
  float* out;
};

struct Smoothing {
  const float *center, *gain, *offset;
};

struct Int8Matrix {
  const uint8_t* values;
  const float* scales;
  Smoothing smoothing;
};

struct Int4Matrix {
  const uint8_t* values;
  const uint16_t* scales;  // bfloat16
  Smoothing smoothing;
};

// Some rows of an int8 matrix, as floats.
struct LookUp {
  int64_t count, outputs, inputs;
  const int32_t* ids;
  const uint8_t* values;
  const float *scales, *gain;
  float* out;
};

// [batch, tokens, kv_heads, ...], with `step` floats from one key head's part to the next.
// The queries that share a key head lie side by side in that part.
struct Heads {
  const float* data;
  int64_t step;
};

// See mask.py, which defines what a query sees.
struct Mask {
  const int32_t *query_rows, *query_indices;  // [batch, queries]
  const int32_t *key_rows, *key_indices;      // [batch, keys]
  bool causal;
  int32_t window;  // 0 for none.
};

struct Attention {
  int64_t batch, queries, keys, heads, kv_heads, depth;
  Heads query, key, value;
  Mask mask;
  const float* bias;  // [heads, 2 * reach + 1], by a query's index less the key's, from -reach up. May be null.
  int64_t reach;
  float scale;
  bool coarse;  // Whether the products may take 16-bit integers.
  float* out;
};

// See paged_attention.py.
constexpr int64_t kPageTokens = 16;

struct PagedAttention {
  int64_t tokens, heads, kv_heads, depth;
  Heads query, key, value;  // With no query, keys and values are only written. With none of those, they are only read.
  int64_t pages, layers, layer;
  void* pool;
  float* scales;  // Null for a pool of float32.
  int64_t entries;
  const int32_t *table, *starts, *indices;
  int32_t window;     // 0 for none.
  const float* bias;  // As in Attention.
  int64_t reach;
  float scale;
  float* out;
};

struct Norm {
  int64_t rows, width;
  const float *x, *residual, *scale, *bias;  // The residual and the bias may be null.
  float epsilon;
  bool centres;  // False for an RMS norm.
  float* out;
  float offset = 0;         // Added to the scale.
  bool adds_after = false;  // Whether the residual is added to the result, and not to x.
};

// See gating.py. `x` is [rows, groups, 2, size].
struct Gating {
  int64_t rows, groups, size;
  const float* x;
  Activation activation;
  float* out;
};

// See rotary.py. `qkv` and `out` are [tokens, kv_heads, parts, depth], and the angles' tables [tokens, pairs].
struct Rotating {
  int64_t tokens, kv_heads, parts, depth, pairs;
  const float *qkv, *cos, *sin;
  const float *query_scale, *key_scale;  // Null unless each head goes through an RMS norm first.
  float epsilon;
  float* out;
  float offset = 0;  // Added to those scales.
};

// See delta_rule_xla.py, for the layouts and for what `reads` and `writes` hold.
constexpr int32_t kEmpty = -1, kContinues = -2, kPadding = -3;

struct DeltaRule {
  int64_t tokens, kv_heads, group, key_depth, value_depth, taps;
  const float *qkv, *gate, *rates;
  const int32_t *reads, *writes;
  const float *filters, *log_decay, *decay_bias, *scale;
  float epsilon;
  float* states;  // Of this layer, in the first slot.
  int64_t slot_size;
  float* out;
};

// See sampling.py.
struct SamplingSettings {
  float candidates, alternatives, normalizes, renormalizes, is_forced, repetition_penalty, presence_penalty, frequency_penalty,
      draws, uniform, temperature, top_k, top_p, min_p;
};

struct Sampling {
  int64_t rows, vocab, room, count;
  const float *logits, *scores, *changes;
  const SamplingSettings* settings;
  int32_t* ids;
  float* values;
  const uint32_t* allowed = nullptr;
};

// The threads and the memory that a kernel may use.
class Workers {
 public:
  using Task = void (*)(const void* closure, int64_t index);
  virtual int64_t count() const = 0;
  // Runs tasks 0 to tasks - 1 on so many threads, and returns when all have finished.
  virtual void run(int64_t tasks, int64_t threads, Task task, const void* closure) const = 0;
  // 64-byte aligned, and the calling thread's own until it next asks for that use.
  enum Use { kForTask, kForAllTasks };
  virtual void* scratch(size_t bytes, Use use = kForTask) const = 0;

 protected:
  ~Workers() = default;
};

struct QuantizedProducts {
  void (*int8)(const Product&, const Int8Matrix&, const Workers&);
  void (*int4)(const Product&, const Int4Matrix&, const Workers&);
};

struct Kernels {
  const char* name;
  QuantizedProducts quantized;
  void (*float_product)(const Product&, const void* weight, FloatType, const Workers&);
  void (*int8_rows)(const LookUp&, const Workers&);
  void (*attention)(const Attention&, const Workers&);
  void (*paged_attention)(const PagedAttention&, const Workers&);
  void (*layer_norm)(const Norm&, const Workers&);
  void (*gate)(const Gating&, const Workers&);
  void (*rotate_heads)(const Rotating&, const Workers&);
  void (*delta_rule)(const DeltaRule&, const Workers&);
  void (*sample)(const Sampling&, const Workers&);
};

// tiles.cc is compiled once for each instruction set. Only call one that this CPU has.
extern const Kernels avx512_vnni, avx_vnni, avx2, arm_dotprod;
extern const QuantizedProducts amx_products;

}  // namespace jaxformers
