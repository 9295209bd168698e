#include "runtime/vulkan/memory.h"

#include "runtime/arithmetic.h"
#include "runtime/error.h"

namespace kvx::runtime::vulkan {

class Allocator::VulkanBuffer : public Buffer {
 public:
  VulkanBuffer(Allocator& allocator, std::size_t bytes, Memory memory)
      : allocator_(allocator),
        deviceBytes_(memory == Memory::Device ? bytes : 0),
        memory_(allocator.device_),
        buffer_(allocator.device_) {
    const LogicalDevice& device = allocator.device_;
    // Vulkan promises no alignment of addresses, so there is room to round up.
    create(bytes + kBufferAlignment, memory);
    const VkBufferDeviceAddressInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                         .buffer = buffer_.get()};
    const Address start = device.vkGetBufferDeviceAddress(device.handle, &info);
    // lavapipe 25 can report success when its mmap has failed.
    if (start == UINT64_MAX) fail(KVX_DEVICE_ERROR, "the Vulkan driver gave a buffer no memory");
    address_ = roundUp(start, kBufferAlignment);
    bytes_ = bytes;
    if (memory == Memory::HostVisible) {
      void* mapped = nullptr;
      check(device.vkMapMemory(device.handle, memory_.get(), 0, VK_WHOLE_SIZE, 0, &mapped),
            "map memory");
      host_ = static_cast<std::byte*>(mapped) + (address_ - start);
    }
    const std::scoped_lock lock(allocator.mutex_);
    allocator.buffers_.emplace(address_, Location{buffer_.get(), address_ - start, bytes});
    allocator.deviceBytes_ += deviceBytes_;
  }

  ~VulkanBuffer() override {
    const std::scoped_lock lock(allocator_.mutex_);
    allocator_.buffers_.erase(address_);
    allocator_.deviceBytes_ -= deviceBytes_;
  }

 private:
  void create(std::size_t bytes, Memory memory) {
    const LogicalDevice& device = allocator_.device_;
    const std::string action = concat("allocate ", bytes, " bytes");
    const VkBufferCreateInfo buffer{
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
        .size = bytes,
        .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    buffer_.create(device.vkCreateBuffer, buffer, action.c_str());
    VkMemoryRequirements needs{};
    device.vkGetBufferMemoryRequirements(device.handle, buffer_.get(), &needs);
    const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                          .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    const VkMemoryAllocateInfo allocation{
        .sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
        .pNext = &flags,
        .allocationSize = needs.size,
        .memoryTypeIndex = allocator_.memoryType(needs.memoryTypeBits, memory)};
    memory_.create(device.vkAllocateMemory, allocation, action.c_str());
    check(device.vkBindBufferMemory(device.handle, buffer_.get(), memory_.get(), 0),
          action.c_str());
  }

  Allocator& allocator_;
  std::size_t deviceBytes_;
  Owned<VkDeviceMemory, &LogicalDevice::vkFreeMemory> memory_;
  Owned<VkBuffer, &LogicalDevice::vkDestroyBuffer> buffer_;
};

// Vulkan lists the plainer and faster types first.
std::uint32_t Allocator::memoryType(std::uint32_t allowed, Memory memory) const {
  constexpr VkMemoryPropertyFlags kCoherent =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  const bool onDevice = memory == Memory::Device;
  const VkMemoryPropertyFlags needed = onDevice ? VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT : kCoherent;
  const VkMemoryPropertyFlags liked = onDevice ? 0 : VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  for (const VkMemoryPropertyFlags flags : {needed | liked, needed}) {
    for (std::uint32_t type = 0; type < physical_.memory.memoryTypeCount; ++type) {
      const VkMemoryPropertyFlags has = physical_.memory.memoryTypes[type].propertyFlags;
      if ((allowed >> type & 1) != 0 && (has & flags) == flags) return type;
    }
  }
  fail(KVX_INCOMPATIBLE, physical_.properties.name, " has no memory that suits a buffer");
}

std::unique_ptr<Buffer> Allocator::allocate(std::size_t bytes, Memory memory) {
  const DeviceProperties& properties = physical_.properties;
  if (bytes > properties.maxAllocationBytes) {
    fail(KVX_OUT_OF_MEMORY, "cannot allocate ", bytes, " bytes: ", properties.id,
         " allows at most ", properties.maxAllocationBytes, " at once");
  }
  if (const std::uint64_t free = freeBytes(); memory == Memory::Device && bytes > free) {
    fail(KVX_OUT_OF_MEMORY, "cannot allocate ", bytes, " bytes: ", properties.id, " has ", free,
         " free");
  }
  return std::make_unique<VulkanBuffer>(*this, bytes, memory);
}

std::optional<Allocator::Location> Allocator::locate(Address address) {
  const std::scoped_lock lock(mutex_);
  const auto below = buffers_.lower_bound(address);
  if (below == buffers_.end()) return std::nullopt;
  const auto& [start, location] = *below;
  const std::uint64_t offset = address - start;
  if (offset >= location.bytesLeft) return std::nullopt;
  return Location{location.buffer, location.offset + offset, location.bytesLeft - offset};
}

std::uint64_t Allocator::freeBytes() {
  const VkMemoryType& type = physical_.memory.memoryTypes[memoryType(UINT32_MAX, Memory::Device)];
  const std::scoped_lock lock(mutex_);
  return excess(physical_.memory.memoryHeaps[type.heapIndex].size, deviceBytes_);
}

}  // namespace kvx::runtime::vulkan
