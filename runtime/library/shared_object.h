// Loads a shared object as it is now, whatever was loaded from its path before.
#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <memory>

namespace kvx::runtime {

struct SharedObjectCloser {
  void operator()(void* handle) const { dlclose(handle); }
};
using SharedObject = std::unique_ptr<void, SharedObjectCloser>;

SharedObject loadSharedObject(const std::filesystem::path& path);

}  // namespace kvx::runtime
