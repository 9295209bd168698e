// What the stand-in driver's entry points share.
#pragma once

#pragma GCC visibility push(default)
#include "runtime/device/cuda/api.h"
#pragma GCC visibility pop

#include <mutex>

#include "tests/emulator/stream.h"

// Returns from the entry point if `call` fails.
#define KVX_TRY(call) \
  if (const CUresult failure = (call)) return failure

// Starts an entry point that needs a context. One such call runs at a time, kernels included.
#define KVX_ENTER()                                        \
  const std::scoped_lock lock(kvx::emulator::driverMutex); \
  KVX_TRY(kvx::emulator::checkContext())

namespace kvx::emulator {

inline std::mutex driverMutex;
CUresult checkContext();

Stream& streamOf(CUstream handle);
// Queues the work, or adds it to the graph that the stream is capturing.
CUresult submit(CUstream handle, Work work);
// For a call that waits or allocates: fails, and spoils the capture, where a capture forbids it.
CUresult checkUnsafeCall();

}  // namespace kvx::emulator
