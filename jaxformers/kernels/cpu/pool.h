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
    const int64_t threads = std::min(count_, tasks);
    auto job = std::make_shared<Job>(tasks, threads, task, closure);
    for (int64_t helper = 1; helper < threads; ++helper) pool_.Schedule([job, helper] { job->work(helper); });
    job->work(0);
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
  // Each thread has a run of consecutive tasks, so that one task can fetch memory for the next, and a core
  // tends to find its rows still in its own cache in the next kernel. Then it helps with the other runs.
  struct Job {
    Job(int64_t tasks, int64_t threads, Task task, const void* closure) : task(task), closure(closure), runs(threads) {
      for (int64_t i = 0; i < threads; ++i) runs[i].next = i * tasks / threads, runs[i].end = (i + 1) * tasks / threads;
    }

    void work(size_t thread) {
      for (size_t i = 0; i < runs.size(); ++i) {
        Run& run = runs[(thread + i) % runs.size()];
        for (int64_t index; (index = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end;) {
          task(closure, index);
          finished.fetch_add(1, std::memory_order_release);
        }
      }
    }

    struct alignas(64) Run {
      std::atomic<int64_t> next;
      int64_t end;
    };

    const Task task;
    const void* const closure;
    std::vector<Run> runs;
    std::atomic<int64_t> finished{0};
  };

  xla::ffi::ThreadPool& pool_;
  const int64_t count_;
};

}  // namespace jaxformers
