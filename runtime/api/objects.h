// What lies behind the C API's handles for libraries and devices, and how its arguments are
// checked.
#pragma once

#include "runtime/device/device.h"
#include "runtime/device/origin.h"
#include "runtime/error.h"

struct kvx_library {
  std::shared_ptr<const kvx::runtime::Library> library;
};

struct kvx_device {
  std::shared_ptr<kvx::runtime::Device> device;
  kvx::runtime::Origin origin;
};

namespace kvx::runtime {

template <typename T>
T& given(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL");
  return *pointer;
}

// Where a new handle goes. It is NULL until the call has succeeded.
template <typename T>
T*& result(T** pointer, const char* name) {
  return given(pointer, name) = nullptr;
}

// Every use of a device goes through this, which refuses a forked child. Releasing there does
// nothing, since even that would call the driver.
inline const std::shared_ptr<Device>& usableDevice(const kvx_device* device) {
  given(device, "device").origin.requireThisProcess("the device was opened");
  return device->device;
}

}  // namespace kvx::runtime
