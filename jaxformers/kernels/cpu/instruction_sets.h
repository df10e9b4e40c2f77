// Which of the instruction sets that were built this CPU can run.
#pragma once

#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#include <unistd.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernels.h"
#include "trial.h"

namespace jaxformers {
namespace {

#if defined(HAS_AMX) && defined(HAS_AVX512_VNNI) && defined(__linux__)

// A tile has 16 rows. With only a few, memory sets the speed anyway.
template <auto kProduct, typename Matrix>
void on_tiles_if_many(const Product& p, const Matrix& w, const Workers& workers) {
  ((p.rows >= 5 ? amx_products : avx512_vnni.quantized).*kProduct)(p, w, workers);
}

// Only for a CPU with AVX-512 VNNI. Null unless it has AMX too, and Linux lets this process use it.
const Kernels* with_amx() {
  constexpr unsigned kTileAndInt8 = 3 << 24;
  constexpr long kArchPrctl = 158, kAskPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & kTileAndInt8) != kTileAndInt8) return nullptr;
  if (syscall(kArchPrctl, kAskPermission, kTileData)) return nullptr;
  static const Kernels set = [] {
    Kernels set = avx512_vnni;
    set.name = "amx";
    set.quantized = {on_tiles_if_many<&QuantizedProducts::int8>, on_tiles_if_many<&QuantizedProducts::int4>};
    return set;
  }();
  return &set;
}

#else
const Kernels* with_amx() { return nullptr; }
#endif

// Those that this CPU has, the default first. The build defines HAS_... for each that its toolchain could compile.
std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
#ifdef HAS_AVX512_VNNI
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&avx512_vnni);
    if (const Kernels* amx = with_amx()) {
      static const bool wins = Trial().prefers(amx->quantized, avx512_vnni.quantized);
      sets.insert(wins ? sets.begin() : sets.end(), amx);
    }
  }
#endif
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef HAS_AVX_VNNI
    unsigned a, b, c, d;
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4) sets.push_back(&avx_vnni);
#endif
#ifdef HAS_AVX2
    sets.push_back(&avx2);
#endif
  }
#elif defined(HAS_ARM_DOTPROD) && defined(__APPLE__)
  sets.push_back(&arm_dotprod);
#elif defined(HAS_ARM_DOTPROD)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&arm_dotprod);
#endif
  return sets;
}

}  // namespace
}  // namespace jaxformers
