// Buffers that kernels reach by device address, and the way back from an address to its buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "runtime/device/vulkan/physical_device.h"

namespace kvx::runtime::vulkan {

// The memory types to try, the best first. A GPU with memory of its own gets only that, since the
// host's would be many times slower. With unified memory every heap serves, and mappable types
// come first.
std::vector<std::uint32_t> memoryTypesFor(Memory memory, bool isUnified,
                                          const VkPhysicalDeviceMemoryProperties& properties);

class Allocator {
 public:
  struct Location {
    VkBuffer buffer;
    VkDeviceSize offset;
    std::size_t bytesLeft;
    std::byte* host = nullptr;  // if it is mapped
    bool isBorrowed = false;
  };

  Allocator(const LogicalDevice& device, const PhysicalDevice& physical);

  [[nodiscard]] std::uint64_t maxBytes() const;
  // Fails with KVX_OUT_OF_MEMORY, and the bytes wanted and free, if there is no room.
  std::unique_ptr<Buffer> allocate(std::size_t bytes, Memory memory);
  std::uint64_t freeBytes();

  // An engine's buffers.
  Address borrow(VkBuffer buffer, std::size_t bytes);
  void giveBack(Address address);

  std::optional<Location> locate(Address address);

 private:
  class VulkanBuffer;
  using HeapBytes = std::array<std::uint64_t, VK_MAX_MEMORY_HEAPS>;

  [[nodiscard]] Address addressOf(VkBuffer buffer) const;
  [[nodiscard]] HeapBytes freeInHeaps() const;
  [[nodiscard]] std::uint64_t totalFree(const HeapBytes& heaps) const;
  // Null if the driver refuses.
  std::unique_ptr<VulkanBuffer> tryType(std::size_t bytes, Memory memory, std::uint32_t type);

  const LogicalDevice& device_;
  const PhysicalDevice& physical_;
  VkPhysicalDeviceMemoryProperties properties_;
  std::vector<std::uint32_t> deviceTypes_, hostTypes_;
  std::recursive_mutex mutex_;
  std::map<Address, Location, std::greater<>> buffers_;
  HeapBytes heldInHeaps_{};
  std::uint64_t deviceBytes_ = 0;
  std::uint64_t allocations_ = 0;
};

}  // namespace kvx::runtime::vulkan
