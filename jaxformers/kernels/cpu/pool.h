// Sharing a kernel's tasks through XLA's own thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace jaxformers {

class PoolWorkers final : public Workers {
 public:
  explicit PoolWorkers(xla::ffi::ThreadPool& pool) : pool_(pool), count_(std::max<int64_t>(pool.num_threads(), 1)) {}

  int64_t count() const override { return count_; }

  // The caller takes tasks too, and waits only for those already begun. So a busy pool slows a kernel
  // down, but cannot block it.
  void run(int64_t tasks, Task task, const void* closure) const override {
    auto job = std::make_shared<Job>(tasks, task, closure);
    for (int64_t helper = 1; helper < std::min(count_, tasks); ++helper) pool_.Schedule([job] { job->work(false); });
    job->work(true);
    for (int spins = 0; job->finished.load(std::memory_order_acquire) < tasks; ++spins)
      if (spins > 1 << 16) std::this_thread::yield();
  }

  void* scratch(size_t bytes, Use use) const override {
    struct alignas(64) Line {
      char bytes[64];
    };
    thread_local std::vector<Line> by_use[2];
    std::vector<Line>& lines = by_use[use];
    if (lines.size() * sizeof(Line) < bytes) lines = std::vector<Line>(bytes / sizeof(Line) + 1);
    return lines.data();
  }

 private:
  struct Job {
    Job(int64_t tasks, Task task, const void* closure) : tasks(tasks), task(task), closure(closure) {}

    // The caller works from the front and its helpers from the back, so that from one kernel to the next
    // a core tends to find its rows still in its own cache.
    void work(bool from_front) {
      for (int64_t own = 0; claimed.fetch_add(1, std::memory_order_relaxed) < tasks; ++own) {
        task(closure, from_front ? own : tasks - 1 - from_back.fetch_add(1, std::memory_order_relaxed));
        finished.fetch_add(1, std::memory_order_release);
      }
    }

    const int64_t tasks;
    const Task task;
    const void* const closure;
    std::atomic<int64_t> claimed{0}, from_back{0}, finished{0};
  };

  xla::ffi::ThreadPool& pool_;
  const int64_t count_;
};

}  // namespace jaxformers
