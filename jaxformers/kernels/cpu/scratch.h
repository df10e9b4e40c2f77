// The memory that a kernel borrows, which each thread keeps for the next.
#pragma once

#include <vector>

#include "kernels.h"

namespace jaxformers {

inline void* thread_scratch(size_t bytes, Workers::Use use) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> by_use[2];
  std::vector<Line>& lines = by_use[use];
  if (lines.size() * sizeof(Line) < bytes) lines = std::vector<Line>(bytes / sizeof(Line) + 1);
  return lines.data();
}

}  // namespace jaxformers
