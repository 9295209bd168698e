// Buffers that kernels reach by device address, and the way back from an address to its buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "runtime/vulkan/physical_device.h"

namespace kvx::runtime::vulkan {

class Allocator {
 public:
  struct Location {
    VkBuffer buffer;
    VkDeviceSize offset;
    std::size_t bytesLeft;
  };

  Allocator(const LogicalDevice& device, const PhysicalDevice& physical)
      : device_(device), physical_(physical) {}

  std::unique_ptr<Buffer> allocate(std::size_t bytes, Memory memory);
  std::optional<Location> locate(Address address);
  // The size of the device's heap less kvx's own buffers; other users of it are not counted.
  std::uint64_t freeBytes();

 private:
  class VulkanBuffer;

  [[nodiscard]] std::uint32_t memoryType(std::uint32_t allowed, Memory memory) const;

  const LogicalDevice& device_;
  const PhysicalDevice& physical_;
  std::mutex mutex_;
  std::map<Address, Location, std::greater<>> buffers_;
  std::uint64_t deviceBytes_ = 0;
};

}  // namespace kvx::runtime::vulkan
