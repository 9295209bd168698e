// Ctrl-C and its like unwind the stack, so that children are stopped and temporary files go.
#pragma once

namespace kvx::autotune {

// No std::exception, so that nothing on the way takes it for an error.
struct Interrupted {
  int signal;

  // Dies of the signal after all, which is how a shell learns to stop a script.
  [[nodiscard]] int endProcess() const;
};

// From now on SIGINT, SIGTERM and SIGHUP take effect only at the next check.
void deferInterruptions();
// Throws Interrupted if one has come.
void checkInterruption();

}  // namespace kvx::autotune
