// Ctrl-C and its like unwind the stack, so that children are stopped and temporary files go.
#pragma once

#include <array>
#include <csignal>

namespace kvx {

// No std::exception, so that nothing on the way takes it for an error.
struct Interrupted {};

// While one exists, SIGINT, SIGTERM and SIGHUP take effect only at a check. If one has come, the
// process dies of it when the outermost of these ends, which is how a shell learns to stop a
// script. So declare it before whatever must be cleaned up.
class DeferredInterruptions {
 public:
  DeferredInterruptions();
  DeferredInterruptions(const DeferredInterruptions&) = delete;
  DeferredInterruptions& operator=(const DeferredInterruptions&) = delete;
  ~DeferredInterruptions();

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP};

  std::array<struct sigaction, kSignals.size()> before_{};
};

// Throws Interrupted if SIGINT, SIGTERM or SIGHUP has come.
void checkInterruption();

}  // namespace kvx
