// Waiting, and keeping threads on cores of their own. In a virtual machine, Linux often wakes a helper on its waker's
// core while another is idle, and takes milliseconds to part them. A short call is over by then.
#pragma once

#include <chrono>
#include <cstdint>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

namespace jaxformers {

using Clock = std::chrono::steady_clock;

template <typename Condition>
void wait_until(Condition holds) {
  for (int64_t spins = 0; !holds(); ++spins)
    if (spins > 1 << 16) std::this_thread::yield();
}

#if defined(__linux__)

inline int current_core() { return sched_getcpu(); }

// Moves this thread off a core, and leaves its affinity as it was.
inline void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (CPU_COUNT(&others) && !sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

#else

inline int current_core() { return -1; }
inline void leave_core(int) {}

#endif

// Lets a helper that is queued on this core run, and so leave it. Seldom, since on a busy machine a stranger runs instead.
inline void let_helper_start() {
  thread_local Clock::time_point last;
  if (Clock::now() - last < std::chrono::milliseconds(2)) return;
  std::this_thread::yield();
  last = Clock::now();
}

}  // namespace jaxformers
