// Tells a forked child from the process that started a driver. A driver's threads stay behind in
// the parent, so the child's calls would wait for them forever.
#pragma once

#include <pthread.h>

#include <atomic>

#include "runtime/error.h"

namespace kvx::runtime {

// The process in which this object was made.
class Origin {
 public:
  [[nodiscard]] bool isInherited() const { return forks_ != forks(); }

  // `event` is what happened when this object was made, such as "the device was opened".
  void requireThisProcess(const char* event) const {
    if (!isInherited()) return;
    fail(KVX_INVALID_STATE, event,
         " before this process was forked, and drivers do not survive a fork; fork before opening "
         "a device, or start workers with spawn");
  }

 private:
  // Cheaper than getpid, which every step would have to call.
  static unsigned forks() {
    static std::atomic<unsigned> count = 0;
    [[maybe_unused]] static const int kRegistered =
        pthread_atfork(nullptr, nullptr, [] { ++count; });
    return count.load(std::memory_order_relaxed);
  }

  unsigned forks_ = forks();
};

}  // namespace kvx::runtime
