// Prints whether the trial prefers each of four rivals: right and fast, wrong in int8, wrong in int4, and right but slow.
#include <cmath>
#include <cstdio>

#include "trial.h"

using namespace jaxformers;

template <auto kProduct, int kTimes, bool kIsWrong, typename Matrix>
void product(const Product& p, const Matrix& w, const Workers& workers) {
  for (int time = 0; time < kTimes; ++time) (amx_products.*kProduct)(p, w, workers);
  float& last = p.out[p.rows * p.outputs - 1];
  if (kIsWrong) last = std::nextafter(last, 0.f);
}

template <int kTimes, bool kInt8IsWrong = false, bool kInt4IsWrong = false>
const QuantizedProducts products = {product<&QuantizedProducts::int8, kTimes, kInt8IsWrong>,
                                    product<&QuantizedProducts::int4, 1, kInt4IsWrong>};

int main() {
  const Trial trial;
  std::printf("%d %d %d %d", trial.prefers(products<1>, products<8>), trial.prefers(products<1, true>, products<8>),
              trial.prefers(products<1, false, true>, products<8>), trial.prefers(products<8>, products<1>));
}
