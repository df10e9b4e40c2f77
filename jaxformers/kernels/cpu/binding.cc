// The custom calls. Each checks every shape before the tile code sees it; XLA checks ranks and types.
// This file is compiled for the plainest CPU of its family, so it loads anywhere.
#include <atomic>
#include <cstring>
#include <initializer_list>
#include <string>

#include "experts.h"
#include "instruction_sets.h"
#include "kernels.h"
#include "pool.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jaxformers {
namespace {

template <size_t kRank>
using F32 = ffi::Buffer<ffi::F32, kRank>;
using Values = ffi::Buffer<ffi::U8, 5>;
using Int4Scales = ffi::Buffer<ffi::BF16, 3>;
template <size_t kRank>
using S32 = ffi::Buffer<ffi::S32, kRank>;
using Bits = ffi::Buffer<ffi::U32, 2>;
using Flag = ffi::Buffer<ffi::PRED, 0>;

std::atomic<const Kernels*> chosen{nullptr};

// Collects the first reason to refuse a call.
class Checks {
 public:
  Checks() { that(chosen.load(), "no instruction set has been selected"); }

  void that(bool holds, const char* problem) {
    if (!holds && problem_.empty()) problem_ = problem;
  }

  template <typename Buffer>
  void shape(const char* name, const Buffer& buffer, std::initializer_list<int64_t> expected) {
    auto actual = buffer.dimensions();
    if (!problem_.empty() || std::equal(actual.begin(), actual.end(), expected.begin(), expected.end())) return;
    problem_ = std::string(name) + " must have shape [";
    for (int64_t size : expected) problem_ += (problem_.back() == '[' ? "" : ", ") + std::to_string(size);
    problem_ += "]";
  }

  // An operand that is left out is passed with no elements.
  template <typename Buffer>
  auto optional(const char* name, const Buffer& buffer, std::initializer_list<int64_t> expected)
      -> decltype(buffer.typed_data()) {
    if (buffer.element_count() == 0) return nullptr;
    shape(name, buffer, expected);
    return buffer.typed_data();
  }

  template <typename Body>
  ffi::Error then(size_t output_size, Body body) {
    if (!problem_.empty()) return ffi::Error::InvalidArgument("jaxformers: " + problem_);
    if (output_size) body(*chosen.load());
    return ffi::Error::Success();
  }

 private:
  std::string problem_;
};

// With `live`, only so many of the first rows are computed. The result's other rows hold anything.
int64_t rows_to_compute(Checks& check, S32<1> live, int64_t rows) {
  const int32_t* count = check.optional("live", live, {1});
  return count ? std::min<int64_t>(std::max(*count, 1), rows) : rows;
}

Activation check_activation(Checks& check, int32_t code) {
  check.that(code >= 0 && code <= int32_t(Activation::kSilu), "unknown activation");
  return Activation(code);
}

template <typename Weights>
Product begin_product(Checks& check, F32<2> x, S32<1> live, F32<1> bias, F32<2> residual, Weights weights, int32_t activation,
                      F32<2> out) {
  const int64_t rows = rows_to_compute(check, live, x.dimensions()[0]), inputs = x.dimensions()[1], outputs = out.dimensions()[1];
  check.that(inputs > 0, "x must have at least one column");
  check.shape("the result", out, {x.dimensions()[0], outputs});
  read_ahead.note(weights.untyped_data(), rows <= ReadAhead::kMostRows ? weights.size_bytes() : 0);
  return {rows, inputs, outputs, x.typed_data(), check.optional("bias", bias, {outputs}),
          check.optional("residual", residual, {x.dimensions()[0], outputs}), check_activation(check, activation), out.typed_data()};
}

int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }

Smoothing check_smoothing(Checks& check, int64_t inputs, int64_t outputs, F32<1> center, F32<1> gain, F32<1> offset) {
  check.shape("center", center, {inputs});
  check.shape("gain", gain, {inputs});
  check.shape("offset", offset, {outputs});
  return {center.typed_data(), gain.typed_data(), offset.typed_data()};
}

Int8Matrix check_matrix(Checks& check, int64_t inputs, int64_t outputs, Values values, F32<3> scales, Smoothing smoothing) {
  const int64_t panels = parts_of(outputs, kPanel), blocks = parts_of(inputs, kBlock);
  check.shape("values", values, {panels, blocks, kBlock / 4, kPanel, 4});
  check.shape("scales", scales, {panels, blocks, kPanel});
  return {values.typed_data(), scales.typed_data(), smoothing};
}

Int4Matrix check_matrix(Checks& check, int64_t inputs, int64_t outputs, Values values, Int4Scales scales, Smoothing smoothing) {
  const int64_t panels = parts_of(outputs, kPanel);
  check.shape("values", values, {panels, parts_of(inputs, kHalf), kHalf / 8, kPanel, 4});
  check.shape("scales", scales, {panels, parts_of(inputs, kBlock), kPanel});
  return {values.typed_data(), scales.typed_data(), smoothing};
}

FloatType check_floats(Checks& check, int64_t inputs, int64_t outputs, ffi::AnyBuffer weight) {
  check.shape("weight", weight, {outputs, inputs});
  const ffi::DataType given = weight.element_type();
  check.that(given == ffi::F32 || given == ffi::BF16 || given == ffi::F16, "weight must be float32, bfloat16 or float16");
  return given == ffi::F32 ? FloatType::kFloat32 : given == ffi::BF16 ? FloatType::kBfloat16 : FloatType::kFloat16;
}

void multiply(const Kernels& k, const Product& p, const Int8Matrix& w, const Workers& workers) { k.quantized.int8(p, w, workers); }
void multiply(const Kernels& k, const Product& p, const Int4Matrix& w, const Workers& workers) { k.quantized.int4(p, w, workers); }

template <typename Scales>
ffi::Error quantized_product(ffi::ThreadPool pool, F32<2> x, S32<1> live, F32<1> bias, F32<2> residual, Values values, Scales scales,
                             F32<1> center, F32<1> gain, F32<1> offset, int32_t activation, ffi::Result<F32<2>> out) {
  Checks check;
  const Product p = begin_product(check, x, live, bias, residual, values, activation, *out);
  const auto w = check_matrix(check, p.inputs, p.outputs, values, scales, check_smoothing(check, p.inputs, p.outputs, center, gain, offset));
  return check.then(out->element_count(), [&](const Kernels& k) { multiply(k, p, w, PoolWorkers(pool)); });
}

ffi::Error float_product(ffi::ThreadPool pool, F32<2> x, S32<1> live, F32<1> bias, F32<2> residual, ffi::AnyBuffer weight,
                         int32_t activation, ffi::Result<F32<2>> out) {
  Checks check;
  const Product p = begin_product(check, x, live, bias, residual, weight, activation, *out);
  const FloatType type = check_floats(check, p.inputs, p.outputs, weight);
  return check.then(out->element_count(),
                    [&](const Kernels& k) { k.float_product(p, weight.untyped_data(), type, PoolWorkers(pool)); });
}

Routing begin_routing(Checks& check, F32<2> x, S32<2> chosen, int32_t count, F32<3> out) {
  const int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1], each = chosen.dimensions()[1], outputs = out.dimensions()[2];
  check.that(inputs > 0 && count > 0, "routing needs a column and an expert");
  check.shape("chosen", chosen, {rows, each});
  check.shape("the result", out, {rows, each, outputs});
  return {rows, each, count, inputs, outputs, x.typed_data(), chosen.typed_data(), out.typed_data()};
}

template <typename Scales>
ffi::Error routed_quantized_product(ffi::ThreadPool pool, F32<2> x, S32<2> chosen, Values values, Scales scales, F32<1> center, F32<1> gain,
                                    F32<1> offset, int32_t count, ffi::Result<F32<3>> out) {
  Checks check;
  const Routing r = begin_routing(check, x, chosen, count, *out);
  check.that(r.outputs % kPanel == 0, "an expert must have whole panels");
  const int64_t outputs = count * r.outputs;
  const auto all = check_matrix(check, r.inputs, outputs, values, scales, check_smoothing(check, r.inputs, outputs, center, gain, offset));
  return check.then(out->element_count(), [&](const Kernels& k) {
    route(r, PoolWorkers(pool), [&](const Product& p, int64_t expert, const Workers& workers) {
      auto w = all;
      w.values += expert * (values.element_count() / count), w.scales += expert * (scales.element_count() / count);
      w.smoothing.offset += expert * r.outputs;
      multiply(k, p, w, workers);
    });
  });
}

ffi::Error routed_float_product(ffi::ThreadPool pool, F32<2> x, S32<2> chosen, ffi::AnyBuffer weight, int32_t count, ffi::Result<F32<3>> out) {
  Checks check;
  const Routing r = begin_routing(check, x, chosen, count, *out);
  const FloatType type = check_floats(check, r.inputs, count * r.outputs, weight);
  return check.then(out->element_count(), [&](const Kernels& k) {
    route(r, PoolWorkers(pool), [&](const Product& p, int64_t expert, const Workers& workers) {
      k.float_product(p, static_cast<const char*>(weight.untyped_data()) + expert * (weight.size_bytes() / count), type, workers);
    });
  });
}

ffi::Error int8_rows(ffi::ThreadPool pool, S32<1> ids, Values values, F32<3> scales, F32<1> gain, int32_t outputs,
                     ffi::Result<F32<2>> out) {
  const int64_t count = ids.element_count(), inputs = gain.element_count();
  const int64_t panels = values.dimensions()[0], blocks = parts_of(inputs, kBlock);
  Checks check;
  check.that(0 < outputs && outputs <= panels * kPanel, "the table must hold its rows");
  check.shape("values", values, {panels, blocks, kBlock / 4, kPanel, 4});
  check.shape("scales", scales, {panels, blocks, kPanel});
  check.shape("the result", *out, {count, inputs});
  const LookUp t{count, outputs, inputs, ids.typed_data(), values.typed_data(), scales.typed_data(), gain.typed_data(), out->typed_data()};
  return check.then(out->element_count(), [&](const Kernels& k) { k.int8_rows(t, PoolWorkers(pool)); });
}

// Each of query, key and value is [batch, tokens, kv_heads, parts * depth]. It stands alone, or is joined with
// the other two: a key head's queries, then its key, then its value.
ffi::Error attention(ffi::ThreadPool pool, F32<4> query, F32<4> key, F32<4> value, S32<2> query_rows,
                     S32<2> query_indices, S32<2> key_rows, S32<2> key_indices, F32<2> bias,
                     bool causal, int32_t window, float scale, bool coarse, ffi::Result<F32<4>> out) {
  const auto sizes = out->dimensions();
  const int64_t batch = sizes[0], queries = sizes[1], heads = sizes[2], depth = sizes[3];
  const int64_t keys = key.dimensions()[1], kv_heads = key.dimensions()[2], group = kv_heads ? heads / kv_heads : 0;
  Checks check;
  check.that(kv_heads > 0 && heads == group * kv_heads, "the heads must be a multiple of the key heads");
  check.that(keys > 0 && scale > 0 && window >= 0, "attention needs a key, a scale above zero and no negative window");
  auto part = [&](const char* name, F32<4> buffer, int64_t tokens, int64_t start, int64_t own_parts) {
    const bool joined = buffer.dimensions()[3] == (group + 2) * depth;
    const int64_t step = (joined ? group + 2 : own_parts) * depth;
    check.shape(name, buffer, {batch, tokens, kv_heads, step});
    return Heads{buffer.typed_data() + (joined ? start * depth : 0), step};
  };
  check.shape("query_rows", query_rows, {batch, queries});
  check.shape("query_indices", query_indices, {batch, queries});
  check.shape("key_rows", key_rows, {batch, keys});
  check.shape("key_indices", key_indices, {batch, keys});
  const Mask mask{query_rows.typed_data(), query_indices.typed_data(), key_rows.typed_data(), key_indices.typed_data(),
                  causal, window};
  const int64_t reach = bias.dimensions()[1] / 2;
  const Attention a{batch, queries, keys, heads, kv_heads, depth,
                    part("query", query, queries, 0, group), part("key", key, keys, group, 1),
                    part("value", value, keys, group + 1, 1), mask,
                    check.optional("bias", bias, {heads, 2 * reach + 1}), reach, scale, coarse, out->typed_data()};
  return check.then(out->element_count(), [&](const Kernels& k) { k.attention(a, PoolWorkers(pool)); });
}

// The pool and its scales are changed in place. Query, key and value are as for attention, without the batch axis.
ffi::Error paged_attention(ffi::ThreadPool pool, ffi::AnyBuffer stored, F32<5> scales, S32<1> layer, F32<3> query, F32<3> key,
                           F32<3> value, S32<1> table, S32<1> starts, S32<1> indices, F32<2> bias, int32_t window, float scale,
                           ffi::Result<F32<3>> out, ffi::Result<ffi::AnyBuffer> new_stored, ffi::Result<F32<5>> new_scales) {
  const auto sizes = stored.dimensions();
  if (sizes.size() != 6) return ffi::Error::InvalidArgument("jaxformers: the pool must have six axes");
  const int64_t pages = sizes[0], layers = sizes[1], kv_heads = sizes[3], depth = sizes[5];
  const int64_t tokens = starts.element_count(), heads = out->dimensions()[1], group = kv_heads ? heads / kv_heads : 0;
  const int64_t entries = table.element_count(), reach = bias.dimensions()[1] / 2;
  Checks check;
  check.shape("the pool", stored, {pages, layers, kPageTokens, kv_heads, 2, depth});
  const bool has_scales = check.optional("scales", scales, {pages, layers, kPageTokens, kv_heads, 2});
  check.that(stored.element_type() == (has_scales ? ffi::S16 : ffi::F32), "the pool must be float32, or int16 with scales");
  check.that(stored.untyped_data() == new_stored->untyped_data() && (!has_scales || scales.typed_data() == new_scales->typed_data()),
             "the pool must be its own result");
  check.that(stored.element_count() && entries && depth % 2 == 0, "the pool and the table must not be empty, nor the depth odd");
  check.that(heads == group * kv_heads && (heads > 0) == (query.element_count() > 0), "the heads must be a multiple of the key heads");
  check.that(scale > 0 && window >= 0, "attention needs a scale above zero and no negative window");
  check.that(layer.element_count() == 1 && 0 <= *layer.typed_data() && *layer.typed_data() < layers, "there is no such layer");
  check.that(!key.element_count() == !value.element_count(), "keys and values come together");
  check.shape("indices", indices, {tokens});
  check.shape("the result", *out, {tokens, heads, depth});
  auto part = [&](const char* name, F32<3> buffer, int64_t start, int64_t own_parts) {
    const bool joined = buffer.dimensions()[2] == (group + 2) * depth;
    const int64_t step = (joined ? group + 2 : own_parts) * depth;
    const float* data = check.optional(name, buffer, {tokens, kv_heads, step});
    return Heads{data && joined ? data + start * depth : data, step};
  };
  const Heads queries = part("query", query, 0, group), keys = part("key", key, group, 1), values = part("value", value, group + 1, 1);
  const float* biases = check.optional("bias", bias, {heads, 2 * reach + 1});
  return check.then(tokens, [&](const Kernels& k) {
    k.paged_attention({tokens, heads, kv_heads, depth, queries, keys, values, pages, layers, *layer.typed_data(), stored.untyped_data(),
                       has_scales ? scales.typed_data() : nullptr, entries, table.typed_data(), starts.typed_data(),
                       indices.typed_data(), window, biases, reach, scale, out->typed_data()},
                      PoolWorkers(pool));
  });
}

ffi::Error layer_norm(ffi::ThreadPool pool, F32<2> x, S32<1> live, F32<2> residual, F32<1> scale, F32<1> bias, float epsilon,
                      bool centres, float offset, bool adds_after, ffi::Result<F32<2>> out) {
  const int64_t rows = x.dimensions()[0], width = x.dimensions()[1];
  Checks check;
  const Norm n{rows_to_compute(check, live, rows), width, x.typed_data(), check.optional("residual", residual, {rows, width}),
               scale.typed_data(), check.optional("bias", bias, {width}), epsilon, centres, out->typed_data(), offset, adds_after};
  check.shape("scale", scale, {width});
  check.shape("the result", *out, {rows, width});
  return check.then(out->element_count(), [&](const Kernels& k) { k.layer_norm(n, PoolWorkers(pool)); });
}

ffi::Error gate(ffi::ThreadPool pool, F32<4> x, S32<1> live, int32_t activation, ffi::Result<F32<3>> out) {
  const int64_t rows = out->dimensions()[0], groups = out->dimensions()[1], size = out->dimensions()[2];
  Checks check;
  check.shape("x", x, {rows, groups, 2, size});
  const Gating g{rows_to_compute(check, live, rows), groups, size, x.typed_data(), check_activation(check, activation), out->typed_data()};
  return check.then(out->element_count(), [&](const Kernels& k) { k.gate(g, PoolWorkers(pool)); });
}

ffi::Error rotate_heads(ffi::ThreadPool pool, F32<4> qkv, S32<1> live, F32<2> cos, F32<2> sin, F32<1> query_scale, F32<1> key_scale,
                        float epsilon, float offset, ffi::Result<F32<4>> out) {
  const auto sizes = qkv.dimensions();
  const int64_t tokens = sizes[0], kv_heads = sizes[1], parts = sizes[2], depth = sizes[3], pairs = cos.dimensions()[1];
  Checks check;
  check.that(parts >= 3 && 2 * pairs <= depth, "a key head needs a query, a key and a value, with two channels for each angle");
  check.shape("cos", cos, {tokens, pairs});
  check.shape("sin", sin, {tokens, pairs});
  check.shape("the result", *out, {tokens, kv_heads, parts, depth});
  const Rotating r{rows_to_compute(check, live, tokens), kv_heads, parts, depth, pairs, qkv.typed_data(), cos.typed_data(), sin.typed_data(),
                   check.optional("query_scale", query_scale, {depth}), check.optional("key_scale", key_scale, {depth}), epsilon,
                   out->typed_data(), offset};
  return check.then(out->element_count(), [&](const Kernels& k) { k.rotate_heads(r, PoolWorkers(pool)); });
}

// The states are changed in place.
ffi::Error delta_rule(ffi::ThreadPool pool, F32<4> states, S32<1> layer, F32<3> qkv, F32<3> gate, F32<3> rates, S32<1> reads, S32<1> writes,
                      F32<3> filters, F32<2> log_decay, F32<2> decay_bias, F32<1> scale, float epsilon, ffi::Result<F32<3>> out,
                      ffi::Result<F32<4>> new_states) {
  const int64_t tokens = qkv.dimensions()[0], kv_heads = qkv.dimensions()[1], channels = qkv.dimensions()[2];
  const int64_t group = log_decay.dimensions()[1], value_depth = scale.element_count(), taps = filters.dimensions()[2];
  const int64_t key_depth = (channels - group * value_depth) / 2, size = group * key_depth * value_depth + (taps - 1) * channels;
  const int64_t slots = states.dimensions()[0], layers = states.dimensions()[1];
  Checks check;
  check.that(key_depth > 0 && taps > 0 && channels == 2 * key_depth + group * value_depth, "a key head needs a query, a key and its values");
  check.shape("the states", states, {slots, layers, kv_heads, size});
  check.that(!slots || states.typed_data() == new_states->typed_data(), "the states must be their own result");
  check.that(layer.element_count() == 1 && 0 <= *layer.typed_data() && *layer.typed_data() < layers, "there is no such layer");
  check.shape("gate", gate, {tokens, kv_heads, group * value_depth});
  check.shape("rates", rates, {tokens, kv_heads, 2 * group});
  check.shape("filters", filters, {kv_heads, channels, taps});
  check.shape("log_decay", log_decay, {kv_heads, group});
  check.shape("decay_bias", decay_bias, {kv_heads, group});
  check.shape("the result", *out, {tokens, kv_heads, group * value_depth});
  for (const S32<1>& moves : {reads, writes}) {
    check.shape("reads and writes", moves, {tokens});
    for (size_t at = 0; at < moves.element_count(); ++at) check.that(moves.typed_data()[at] < slots, "there is no such slot");
  }
  return check.then(out->element_count(), [&](const Kernels& k) {
    k.delta_rule({tokens, kv_heads, group, key_depth, value_depth, taps, qkv.typed_data(), gate.typed_data(), rates.typed_data(),
                  reads.typed_data(), writes.typed_data(), filters.typed_data(), log_decay.typed_data(), decay_bias.typed_data(),
                  scale.typed_data(), epsilon, states.typed_data() + *layer.typed_data() * kv_heads * size, layers * kv_heads * size,
                  out->typed_data()},
                 PoolWorkers(pool));
  });
}

ffi::Error sample(ffi::ThreadPool pool, F32<2> logits, F32<2> scores, F32<3> changes, F32<2> settings, Bits allowed,
                  ffi::Result<S32<3>> ids, ffi::Result<F32<3>> values) {
  const int64_t rows = logits.dimensions()[0], vocab = logits.dimensions()[1], room = changes.dimensions()[2], count = ids->dimensions()[2];
  Checks check;
  const float* own_scores = check.optional("scores", scores, {rows, vocab});
  check.shape("changes", changes, {rows, 4, room});
  check.shape("settings", settings, {rows, sizeof(SamplingSettings) / sizeof(float)});
  if (allowed.element_count()) check.shape("allowed", allowed, {rows, (vocab + 31) / 32});
  check.shape("the ids", *ids, {rows, 2, count});
  check.shape("the values", *values, {rows, 3, count});
  const Sampling p{rows, vocab, room, count, logits.typed_data(), own_scores ? own_scores : logits.typed_data(), changes.typed_data(),
                   reinterpret_cast<const SamplingSettings*>(settings.typed_data()), ids->typed_data(), values->typed_data(),
                   allowed.element_count() ? allowed.typed_data() : nullptr};
  return check.then(ids->element_count(), [&](const Kernels& k) { k.sample(p, PoolWorkers(pool)); });
}

// See host_calls.py.
using Host = void (*)(int32_t key, const int32_t* tokens, int64_t rows, uint32_t* allowed, int64_t words, bool* goes_on);
std::atomic<Host> host;

ffi::Error ask_host(S32<0> key, S32<1> tokens, Bits allowed, ffi::Result<Bits> next, ffi::Result<Flag> goes_on) {
  const int64_t rows = tokens.dimensions()[0], words = allowed.dimensions()[1];
  Checks check;
  check.shape("allowed", allowed, {rows, words});
  check.shape("the result", *next, {rows, words});
  return check.then(1, [&](const Kernels&) {
    std::memmove(next->typed_data(), allowed.typed_data(), allowed.size_bytes());
    *goes_on->typed_data() = !*key.typed_data();
    if (const Host ask = host; ask && *key.typed_data())
      ask(*key.typed_data(), tokens.typed_data(), rows, next->typed_data(), words, goes_on->typed_data());
  });
}

auto on_pool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }
auto of_product() { return on_pool().Arg<F32<2>>().Arg<S32<1>>().Arg<F32<1>>().Arg<F32<2>>(); }
auto of_routing() { return on_pool().Arg<F32<2>>().Arg<S32<2>>(); }

}  // namespace

#pragma GCC visibility push(default)

// Selects the named instruction set, or the fastest for "". Returns its name, or null if this CPU lacks it.
extern "C" const char* jaxformers_select(const char* name) {
  for (const Kernels* set : supported())
    if (!*name || !std::strcmp(name, set->name)) return (chosen = set)->name;
  return nullptr;
}

extern "C" void jaxformers_limit_threads(int count) { most_threads = std::max(count, 1); }

extern "C" void jaxformers_set_host(Host function) { host = function; }

// The version of XLA's custom-call interface that this library was built for.
extern "C" int jaxformers_ffi_major() { return XLA_FFI_API_MAJOR; }
extern "C" int jaxformers_ffi_minor() { return XLA_FFI_API_MINOR; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_int8_product, quantized_product<F32<3>>,
                              of_product().Arg<Values>().Arg<F32<3>>()
                                  .Arg<F32<1>>().Arg<F32<1>>().Arg<F32<1>>().Attr<int32_t>("activation").Ret<F32<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_int4_product, quantized_product<Int4Scales>,
                              of_product().Arg<Values>().Arg<Int4Scales>()
                                  .Arg<F32<1>>().Arg<F32<1>>().Arg<F32<1>>().Attr<int32_t>("activation").Ret<F32<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_float_product, float_product,
                              of_product().Arg<ffi::AnyBuffer>()
                                  .Attr<int32_t>("activation").Ret<F32<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_routed_int8_product, routed_quantized_product<F32<3>>,
                              of_routing().Arg<Values>().Arg<F32<3>>()
                                  .Arg<F32<1>>().Arg<F32<1>>().Arg<F32<1>>().Attr<int32_t>("count").Ret<F32<3>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_routed_int4_product, routed_quantized_product<Int4Scales>,
                              of_routing().Arg<Values>().Arg<Int4Scales>()
                                  .Arg<F32<1>>().Arg<F32<1>>().Arg<F32<1>>().Attr<int32_t>("count").Ret<F32<3>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_routed_float_product, routed_float_product,
                              of_routing().Arg<ffi::AnyBuffer>().Attr<int32_t>("count").Ret<F32<3>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_delta_rule, delta_rule,
                              on_pool().Arg<F32<4>>().Arg<S32<1>>().Arg<F32<3>>().Arg<F32<3>>().Arg<F32<3>>().Arg<S32<1>>().Arg<S32<1>>()
                                  .Arg<F32<3>>().Arg<F32<2>>().Arg<F32<2>>().Arg<F32<1>>().Attr<float>("epsilon").Ret<F32<3>>().Ret<F32<4>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_int8_rows, int8_rows,
                              on_pool().Arg<S32<1>>().Arg<Values>().Arg<F32<3>>().Arg<F32<1>>().Attr<int32_t>("outputs").Ret<F32<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_attention, attention,
                              on_pool().Arg<F32<4>>().Arg<F32<4>>().Arg<F32<4>>()
                                  .Arg<S32<2>>().Arg<S32<2>>().Arg<S32<2>>().Arg<S32<2>>().Arg<F32<2>>()
                                  .Attr<bool>("causal").Attr<int32_t>("window").Attr<float>("scale")
                                  .Attr<bool>("coarse").Ret<F32<4>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_paged_attention, paged_attention,
                              on_pool().Arg<ffi::AnyBuffer>().Arg<F32<5>>().Arg<S32<1>>().Arg<F32<3>>().Arg<F32<3>>().Arg<F32<3>>()
                                  .Arg<S32<1>>().Arg<S32<1>>().Arg<S32<1>>().Arg<F32<2>>().Attr<int32_t>("window")
                                  .Attr<float>("scale").Ret<F32<3>>().Ret<ffi::AnyBuffer>().Ret<F32<5>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_layer_norm, layer_norm,
                              on_pool().Arg<F32<2>>().Arg<S32<1>>().Arg<F32<2>>().Arg<F32<1>>().Arg<F32<1>>()
                                  .Attr<float>("epsilon").Attr<bool>("centres").Attr<float>("offset").Attr<bool>("adds_after").Ret<F32<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_gate, gate, on_pool().Arg<F32<4>>().Arg<S32<1>>().Attr<int32_t>("activation").Ret<F32<3>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_rotate_heads, rotate_heads,
                              on_pool().Arg<F32<4>>().Arg<S32<1>>().Arg<F32<2>>().Arg<F32<2>>().Arg<F32<1>>().Arg<F32<1>>()
                                  .Attr<float>("epsilon").Attr<float>("offset").Ret<F32<4>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_sample, sample,
                              on_pool().Arg<F32<2>>().Arg<F32<2>>().Arg<F32<3>>().Arg<F32<2>>().Arg<Bits>().Ret<S32<3>>().Ret<F32<3>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxformers_ask_host, ask_host,
                              ffi::Ffi::Bind().Arg<S32<0>>().Arg<S32<1>>().Arg<Bits>().Ret<Bits>().Ret<Flag>());

#pragma GCC visibility pop

}  // namespace jaxformers
