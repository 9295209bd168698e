// What an engine does with the CUDA driver beside kvx: streams of its own, and graphs.
#pragma once

#include <functional>
#include <memory>

#include "kvx/kvx.h"

namespace kvx::conformance {

// A stream that does not wait for the default one; null where the device is not CUDA's.
std::shared_ptr<void> newStream();

// Captures what `calls` queue on the stream. The result launches that again.
std::function<void()> captureGraph(kvx_stream stream, const std::function<void()>& calls);

// The result says, with no wait, whether the work queued so far has ended. It may be called during
// a capture.
std::function<bool()> watchEnd(kvx_stream stream);

}  // namespace kvx::conformance
