#include "autotune/interruption.h"

#include <csignal>
#include <initializer_list>

namespace kvx::autotune {
namespace {

volatile std::sig_atomic_t pendingSignal = 0;

}  // namespace

int Interrupted::endProcess() const {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
  return 1;
}

void deferInterruptions() {
  struct sigaction note{};  // without SA_RESTART, so that a wait for a lock ends
  note.sa_handler = [](int signal) { pendingSignal = signal; };
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction before{};
    sigaction(signal, nullptr, &before);
    if (before.sa_handler != SIG_IGN) sigaction(signal, &note, nullptr);  // as under nohup
  }
}

void checkInterruption() {
  if (pendingSignal != 0) throw Interrupted{pendingSignal};
}

}  // namespace kvx::autotune
