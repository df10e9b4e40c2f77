// Sharing a kernel's tasks through XLA's own thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "cores.h"
#include "kernels.h"
#include "mailbox.h"
#include "read_ahead.h"
#include "scratch.h"
#include "xla/ffi/api/ffi.h"

namespace jaxformers {

// XLA's pool may have been made before anyone could size it.
inline std::atomic<int64_t> most_threads{1};

class PoolWorkers final : public Workers {
 public:
  explicit PoolWorkers(xla::ffi::ThreadPool& pool) : pool_(pool), count_(std::clamp<int64_t>(pool.num_threads(), 1, most_threads)) {}

  int64_t count() const override { return count_; }

  // The caller takes tasks too, and waits only for those already begun. So a busy pool slows a kernel
  // down, but cannot block it.
  void run(int64_t tasks, int64_t threads, Task task, const void* closure) const override {
    auto job = std::make_shared<Job>(tasks, threads, task, closure);
    for (int64_t helper = 1; helper < threads; ++helper)
      if (!mailbox(helper).hand(job)) pool_.Schedule([job, helper] { help(job, helper); });
    job->work(0);
    if (!job->is_helped) let_helper_start();
    wait_until([&] { return job->finished.load(std::memory_order_acquire) == tasks; });
  }

  void* scratch(size_t bytes, Use use) const override { return thread_scratch(bytes, use); }

 private:
  // Each thread has a run of consecutive tasks, so that one task can fetch memory for the next, and a core
  // tends to find its rows still in its own cache in the next kernel. Then it helps with the other runs.
  struct Job {
    Job(int64_t tasks, int64_t threads, Task task, const void* closure) : task(task), closure(closure), runs(threads) {
      for (int64_t i = 0; i < threads; ++i) runs[i].next = i * tasks / threads, runs[i].end = (i + 1) * tasks / threads;
    }

    void work(size_t thread) {
      for (size_t i = 0; i < runs.size() && finished.load(std::memory_order_relaxed) < runs.back().end; ++i) {
        Run& run = runs[(thread + i) % runs.size()];
        int64_t done = 0;
        for (int64_t index; (index = run.take()) < run.end; ++done) task(closure, index);
        if (done) finished.fetch_add(done, std::memory_order_release);
      }
    }

    struct alignas(64) Run {
      std::atomic<int64_t> next;
      int64_t end;
      // It looks first, or every thread would write to every finished run's line of the cache.
      int64_t take() { return next.load(std::memory_order_relaxed) < end ? next.fetch_add(1, std::memory_order_relaxed) : end; }
    };

    const Task task;
    const void* const closure;
    std::vector<Run> runs;
    std::atomic<int64_t> finished{0};
    const int callers_core = current_core();
    std::atomic<bool> is_helped{false};
  };

  static Mailbox<Job>& mailbox(int64_t helper) {
    constexpr int kCount = 256;
    static auto* const boxes = new Mailbox<Job>[kCount];  // Never freed, since a helper may outlive `main`.
    return boxes[helper % kCount];
  }

  // Stays for further jobs while they follow closely. Not for ever, since XLA's own tasks may be waiting for this thread.
  static void help(std::shared_ptr<Job> job, int64_t helper) {
    Mailbox<Job>& box = mailbox(helper);
    for (int jobs_left = 64; job; job = box.close()) {
      leave_core(job->callers_core);
      job->is_helped = true;
      job->work(helper);
      if (!--jobs_left || !box.open()) return;
      const auto deadline = Clock::now() + std::chrono::microseconds(40);
      read_ahead.fetch(helper, job->runs.size(), [&] { return box.is_open(); });
      while (box.is_open() && Clock::now() < deadline) continue;
    }
  }

  xla::ffi::ThreadPool& pool_;
  const int64_t count_;
};

}  // namespace jaxformers
