// Exponentials and activations, to within a few units in float32's last place. NaN stays NaN.
#pragma once

#include "simd.h"

namespace jaxformers {
namespace {

constexpr float kLog2E = 1.44269504f;

// For x up to 127. Gives exactly zero from -127 down, which is what masks rely on.
INLINE Floats exp2(Floats x) {
  x = max(splat(-127), x);
  Floats rounded = x + 12583039.f;  // 1.5 * 2^23 + 127 leaves the biased exponent in the low bits.
  Floats f = x - (rounded - 12583039.f);
  Floats power = 1.0f + f * (0.693146978f + f * (0.24022242f + f * (0.0555073378f + f * (0.00967152109f + f * 0.00132647458f))));
  return power * (Floats)((Bits)rounded << 23);
}

INLINE Floats gelu(Floats x) {
  // A minimax fit of log2 of the normal distribution's tail, which needs no division.
  Floats a = abs(x);
  a = a > 6 ? splat(6) : a;
  Floats log_tail = -1.0f + a * (-1.15114708f + a * (-0.458915684f + a * (-0.0532381907f + a * (0.00797746582f + a * (-0.000739875266f + a * 2.99243166e-05f)))));
  return max(Floats{}, x) - a * exp2(log_tail);
}

INLINE Floats damped(Floats x, Floats exponent) { return x / (1 + exp2(exponent > 126 ? splat(126) : exponent)); }

INLINE Floats gelu_tanh(Floats x) {
  constexpr float kSlope = -2 * 0.797884561f * kLog2E;
  return damped(x, x * (kSlope + kSlope * 0.044715f * x * x));
}

// Calls body(function), so that the body is compiled for each activation.
template <typename Body>
INLINE void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kIdentity: return body([](Floats x) { return x; });
    case Activation::kRelu: return body([](Floats x) { return max(Floats{}, x); });
    case Activation::kGelu: return body([](Floats x) { return gelu(x); });
    case Activation::kGeluTanh: return body([](Floats x) { return gelu_tanh(x); });
    case Activation::kSilu: return body([](Floats x) { return damped(x, -kLog2E * x); });
  }
}

// Ends a product: adds the bias to `width` sums of each of some rows, applies the activation, and stores them
// with the residual.
INLINE void finish(const Product& p, const float* sums, int64_t stride, int64_t row, int64_t rows, int64_t column,
                   int64_t width) {
  const float* bias = p.bias ? p.bias + column : nullptr;
  const int64_t outputs = p.outputs;
  float* out = p.out + row * outputs + column;
  with_activation(p.activation, [&](auto activation) INLINED {
    int64_t done = 0;
    for (; done + 4 * kLanes <= width; done += 4 * kLanes) {
      Floats added[4];
      UNROLL for (int v = 0; v < 4; ++v) added[v] = bias ? load(bias + done + v * kLanes) : Floats{};
      for (int64_t r = 0; r < rows; ++r) {
        Floats y[4];
        UNROLL for (int v = 0; v < 4; ++v) y[v] = activation(load(sums + r * stride + done + v * kLanes) + added[v]);
        UNROLL for (int v = 0; v < 4; ++v) store(out + r * outputs + done + v * kLanes, y[v]);
      }
    }
    each_vector(width - done, [&](int64_t at, int64_t count) INLINED {
      at += done;
      const Floats added = bias ? load(bias + at, count) : Floats{};
      for (int64_t r = 0; r < rows; ++r) store(out + r * outputs + at, activation(load(sums + r * stride + at, count) + added), count);
    });
  });
  if (!p.residual) return;
  const float* residual = p.residual + row * outputs + column;
  for (int64_t r = 0; r < rows; ++r, out += outputs, residual += outputs)
    each_vector(width, [&](int64_t at, int64_t count) INLINED { store(out + at, load(out + at, count) + load(residual + at, count), count); });
}

}  // namespace
}  // namespace jaxformers
