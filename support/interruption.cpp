#include "support/interruption.h"

#include <atomic>
#include <cstddef>

namespace kvx {
namespace {

std::atomic<int> pendingSignal = 0;  // any thread may get the signal

}  // namespace

DeferredInterruptions::DeferredInterruptions() {
  struct sigaction note{};  // without SA_RESTART, so that a wait for a lock ends
  note.sa_handler = [](int signal) { pendingSignal = signal; };
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &before_[i]);
    if (before_[i].sa_handler != SIG_IGN) sigaction(kSignals[i], &note, nullptr);  // as under nohup
  }
}

DeferredInterruptions::~DeferredInterruptions() {
  for (std::size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &before_[i], nullptr);
  if (pendingSignal != 0) std::raise(pendingSignal);
}

void checkInterruption() {
  if (pendingSignal != 0) throw Interrupted();
}

}  // namespace kvx
