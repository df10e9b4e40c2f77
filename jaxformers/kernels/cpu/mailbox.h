// Where a helper thread that is still awake gets its next job. Through the pool, another thread would be woken for it.
#pragma once

#include <atomic>
#include <memory>

#include "cores.h"

namespace jaxformers {

template <typename Job>
class alignas(64) Mailbox {
 public:
  // Fails if another helper has it.
  bool open() { return change(kClosed, kOpen); }
  bool is_open() const { return state_.load(std::memory_order_relaxed) == kOpen; }

  // Fails if no helper is waiting.
  bool hand(const std::shared_ptr<Job>& job) {
    if (!change(kOpen, kFilling)) return false;
    job_ = job;
    state_ = kFull;
    return true;
  }

  // For the helper that opened it. Returns the job that was handed in, if any.
  std::shared_ptr<Job> close() {
    if (change(kOpen, kClosed)) return nullptr;
    wait_until([&] { return state_ == kFull; });
    std::shared_ptr<Job> job = std::move(job_);
    state_ = kClosed;
    return job;
  }

 private:
  enum State { kClosed, kOpen, kFilling, kFull };
  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  std::atomic<State> state_{kClosed};
  std::shared_ptr<Job> job_;
};

}  // namespace jaxformers
