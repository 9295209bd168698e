#include "runtime/error.h"

#include <array>
#include <cstdio>

namespace kvx::runtime {
namespace {

// Of a fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 2048> lastError{};

}  // namespace

kvx_status report(kvx_status status, const char* message) noexcept {
  std::snprintf(lastError.data(), lastError.size(), "%s", message);
  return status;
}

}  // namespace kvx::runtime

const char* kvx_last_error() { return kvx::runtime::lastError.data(); }
