// Inside the runtime a failure is thrown; `guarded` turns it into a status at the boundary.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

#include "kvx/kvx.h"
#include "support/errors.h"

namespace kvx::runtime {

class Error : public std::runtime_error {
 public:
  Error(kvx_status status, const std::string& message) : runtime_error(message), status_(status) {}
  [[nodiscard]] kvx_status status() const { return status_; }

 private:
  kvx_status status_;
};

template <typename... Parts>
[[noreturn]] void fail(kvx_status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

// Fails with KVX_INVALID_ARGUMENT unless `condition` holds.
template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail(KVX_INVALID_ARGUMENT, parts...);
  }
}

// Keeps `message` for kvx_last_error(), and returns `status`.
kvx_status report(kvx_status status, const char* message) noexcept;

template <typename Body>
[[nodiscard]] kvx_status guarded(Body&& body) noexcept {
  try {
    body();
    return KVX_OK;
  } catch (const Error& error) {
    return report(error.status(), error.what());
  } catch (const std::invalid_argument& error) {
    return report(KVX_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return report(KVX_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(KVX_INTERNAL_ERROR, error.what());
  }
}

}  // namespace kvx::runtime
