// How a product is cut into tasks.
#pragma once

#include "simd.h"

namespace jaxformers {
namespace {

constexpr int64_t kBandBytes = 400 * 1024;

struct Share {
  int64_t row, row_end, panel, panel_end;
};

// Bands of rows that stay in the second-level cache, by runs of panels that give each thread several tasks.
class Split {
 public:
  Split(const Product& p, int64_t panels, int64_t tile_rows, int64_t row_bytes, const Workers& workers)
      : rows_(p.rows), panels_(panels) {
    // With enough rows to repay reading all the weights, each thread has its own, which then stay in its cache.
    const int64_t owners = max(min(workers.count(), rows_ / 128), 1);
    const int64_t bands = ceil_div(rows_ * row_bytes, kBandBytes * owners) * owners;
    const int64_t tiles = ceil_div(rows_, tile_rows), bands_for_all_threads = ceil_div(workers.count(), panels);
    band_ = min(ceil_div(tiles, bands), max(tiles / bands_for_all_threads, 1)) * tile_rows;
    runs_ = min(panels, ceil_div(12 * workers.count(), ceil_div(rows_, band_)));
  }

  int64_t tasks() const { return ceil_div(rows_, band_) * runs_; }

  Share share(int64_t task) const {
    const int64_t row = task / runs_ * band_, run = task % runs_;
    return {row, min(row + band_, rows_), run * panels_ / runs_, (run + 1) * panels_ / runs_};
  }

 private:
  int64_t rows_, panels_, band_, runs_;
};

}  // namespace
}  // namespace jaxformers
