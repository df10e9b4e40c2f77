// The int8 and int4 products on AMX's tiles. They round and scale as the VNNI kernels do, and so give the same bits.
#include "amx_tiles.h"
#include "quantized_product.h"

namespace jaxformers {
namespace {

constexpr int kSide = 16;
static_assert(kGroup == 2 * kSide && kSeesOffset);

// A group's rows stay in four tiles, by upper and lower rows and by the block's halves. The weights pass in strips of 16 outputs.
class TileMultiplier {
 public:
  // For each task, since other code on this thread may configure the tiles too.
  TileMultiplier() { configure_tiles(TileConfig{}); }
  ~TileMultiplier() { release_tiles(); }

  static int64_t passes(int64_t rows) { return ceil_div(rows, kGroup); }

  static void add_block(const RoundedBlock& x, int rows, WeightBlock w, int size, Prefetcher& prefetcher, float (*sums)[kPanel]) {
    const bool has_lower = rows > kSide, is_whole = size > kHalf;
    load_rows<0>(x, has_lower);
    if (is_whole) load_rows<1>(x, has_lower);
    alignas(64) int32_t dots[kGroup][kSide];
    auto scale = [&](int column) INLINED {
      for (int row = 0; row < rows; ++row)
        UNROLL for (int at = 0; at < kSide; at += kLanes)
          add_scaled(x.rows[row], load<Ints>(dots[row] + at) + x.rows[row].start, w.scales + column + at, sums[row] + column + at);
    };
    for (int column = 0; column < kPanel; column += kSide) {
      zero_tile<kUpperSums>();
      if (has_lower) zero_tile<kLowerSums>();
      multiply<0>(w.values + 4 * column, has_lower);
      if (is_whole) multiply<1>(w.values + 4 * column, has_lower);
      prefetcher.some();
      if (column) scale(column - kSide);  // While the tiles multiply.
      prefetcher.some();
      store_tile<kUpperSums>(dots[0], sizeof dots[0]);
      if (has_lower) store_tile<kLowerSums>(dots[kSide], sizeof dots[0]);
    }
    scale(kPanel - kSide);
  }

 private:
  // Each of the last three is two tiles, one for each half.
  static constexpr int kUpperSums = 0, kLowerSums = 1, kUpperRows = 2, kLowerRows = 4, kWeights = 6;

  // Rows past the group's last hold anything. Their sums are never read.
  template <int kPart>
  static INLINE void load_rows(const RoundedBlock& x, bool has_lower) {
    load_tile<kUpperRows + kPart>(x.values[0] + kPart * kHalf, kBlock);
    if (has_lower) load_tile<kLowerRows + kPart>(x.values[kSide] + kPart * kHalf, kBlock);
  }

  template <int kPart>
  static INLINE void multiply(const uint8_t* strip, bool has_lower) {
    load_tile<kWeights + kPart>(strip + kPart * kHalfBytes, 4 * kPanel);
    multiply_tiles<kUpperSums, kUpperRows + kPart, kWeights + kPart>();
    if (has_lower) multiply_tiles<kLowerSums, kLowerRows + kPart, kWeights + kPart>();
  }
};

}  // namespace

const QuantizedProducts amx_products = {quantized_product<TileMultiplier>, quantized_product<TileMultiplier>};

}  // namespace jaxformers
