// With few rows, products wait for memory, and between them memory waits for XLA. So a helper thread that has run
// out of tasks fetches the matrix that came next the last time. A wrong guess only wastes the fetch: prefetching
// cannot fault, even where the memory has since been freed.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace jaxformers {

class ReadAhead {
 public:
  static constexpr int64_t kMostRows = 32;

  // Called as a product begins. With no bytes, nothing is fetched until the next call.
  void note(const void* matrix, int64_t bytes) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(matrix);
    Span* before = next_.exchange(bytes ? &after_[start * 0x9e3779b97f4a7c15 >> (64 - kSlotBits)] : nullptr, kAnyOrder);
    if (before) before->start.store(start, kAnyOrder), before->bytes.store(bytes, kAnyOrder);
  }

  // Starts at the part that this thread will multiply by.
  template <typename IsIdle>
  void fetch(int64_t thread, int64_t threads, IsIdle is_idle) const {
    const Span* next = next_.load(kAnyOrder);
    if (!next) return;
    const uintptr_t start = next->start.load(kAnyOrder);
    const int64_t pages = next->bytes.load(kAnyOrder) / kPage;
    for (int64_t page = 0; page < std::min(pages, kMostPages) && is_idle(); ++page) {
      const uintptr_t from = start + (pages * thread / threads + page) % pages * kPage;
      for (uintptr_t line = from; line < from + kPage; line += 64) __builtin_prefetch(reinterpret_cast<void*>(line), 0, 2);
    }
  }

 private:
  static constexpr int kSlotBits = 12;
  static constexpr int64_t kPage = 4096, kMostPages = 256;
  static constexpr auto kAnyOrder = std::memory_order_relaxed;

  struct Span {
    std::atomic<uintptr_t> start;
    std::atomic<int64_t> bytes;
  };

  Span after_[1 << kSlotBits];
  std::atomic<Span*> next_;
};

inline ReadAhead read_ahead;

}  // namespace jaxformers
