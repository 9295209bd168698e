// A caller's allocator, whose memory comes filled with one byte.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "tests/conformance/environment.h"
#include "tests/conformance/tensor.h"

namespace kvx::conformance {

class CallersMemory {
 public:
  explicit CallersMemory(std::uint8_t fill = 0xff) : fill_(fill) {}
  CallersMemory(const CallersMemory&) = delete;
  CallersMemory& operator=(const CallersMemory&) = delete;

  [[nodiscard]] const kvx_allocator* allocator() const { return &allocator_; }
  [[nodiscard]] std::uint64_t lentBytes() const { return lentBytes_; }
  [[nodiscard]] std::uint64_t largestRequest() const { return largestRequest_; }
  void refuseMore(bool refuses) { refuses_ = refuses; }

 private:
  void* lend(std::size_t bytes) {
    if (refuses_) return nullptr;
    const DeviceMemory memory = allocate(bytes);
    must(kvx_device_upload(device(), memory.get(), std::vector(bytes, fill_).data(), bytes, {}));
    lent_[memory.get()] = memory;
    lentBytes_ += bytes;
    largestRequest_ = std::max<std::uint64_t>(largestRequest_, bytes);
    return memory.get();
  }

  void takeBack(void* data, std::size_t bytes) {
    EXPECT_EQ(lent_.erase(data), 1U) << "this memory was not lent";
    lentBytes_ -= bytes;
  }

  kvx_allocator allocator_ = {
      sizeof allocator_, this,
      [](void* self, std::size_t bytes) { return static_cast<CallersMemory*>(self)->lend(bytes); },
      [](void* self, void* data, std::size_t bytes) {
        static_cast<CallersMemory*>(self)->takeBack(data, bytes);
      }};
  std::uint8_t fill_;
  bool refuses_ = false;
  std::map<void*, DeviceMemory> lent_;
  std::uint64_t lentBytes_ = 0, largestRequest_ = 0;
};

}  // namespace kvx::conformance
