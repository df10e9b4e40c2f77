// AMX's instructions. GCC 12's intrinsics do not declare the memory that they touch, so stores before them can be dropped.
#pragma once

#include "simd.h"

namespace jaxformers {
namespace {

// Eight tiles of 16 rows by 64 bytes.
struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

#if defined(AMX_STAND_IN)
#include AMX_STAND_IN  // The tests' software form of what follows.
#else

INLINE void configure_tiles(const TileConfig& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
}

// Adds to kSums the product of signed bytes with unsigned ones.
template <int kSums, int kSigned, int kUnsigned>
INLINE void multiply_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kSigned), "i"(kUnsigned));
}

#endif

}  // namespace
}  // namespace jaxformers
