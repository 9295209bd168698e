// Stacks that take turns on one thread. swapcontext would make a system call at every turn.
#pragma once

#include <cstddef>

namespace kvx::emulator {

// Saves the caller in `*from` and resumes `to`.
extern "C" void kvxSwitchFiber(void** from, void* to);

class FiberStack {
 public:
  FiberStack();
  ~FiberStack();
  FiberStack(const FiberStack&) = delete;
  FiberStack& operator=(const FiberStack&) = delete;

  // A context that calls `body`, which must never return.
  [[nodiscard]] void* start(void (*body)()) const;

 private:
  std::byte* base_;
  std::byte* top_;
};

}  // namespace kvx::emulator
