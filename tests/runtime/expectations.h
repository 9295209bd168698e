// How the runtime's tests look at statuses, and where they keep files.
#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <string>
#include <string_view>

#include "kvx/kvx.h"

namespace kvx::runtime {

inline testing::AssertionResult succeeds(kvx_status status) {
  if (status == KVX_OK) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << status << ": " << kvx_last_error();
}

inline testing::AssertionResult says(std::string_view message, std::string_view part) {
  if (message.find(part) != message.npos && message.find('\n') == message.npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the message is: " << message;
}

inline testing::AssertionResult fails(kvx_status status, kvx_status expected,
                                      std::string_view part) {
  if (status == expected) return says(kvx_last_error(), part);
  return testing::AssertionFailure() << "status " << status << ": " << kvx_last_error();
}

inline testing::AssertionResult refused(kvx_status status, std::string_view part) {
  return fails(status, KVX_INVALID_ARGUMENT, part);
}

// One at a time in a process.
struct ScratchFolder {
  ScratchFolder() { std::filesystem::create_directories(path); }
  ~ScratchFolder() { std::filesystem::remove_all(path); }

  const std::filesystem::path path = testing::TempDir() + "kvx-runtime-" + std::to_string(getpid());
};

}  // namespace kvx::runtime
