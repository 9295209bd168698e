#include "runtime/device/vulkan/memory.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "runtime/error.h"
#include "support/arithmetic.h"

namespace kvx::runtime::vulkan {
namespace {

constexpr VkMemoryPropertyFlags kMappable =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
// A driver rounds a buffer's size up to at most this, which must not take it past the limit.
constexpr std::uint64_t kSizeGranule = 64 << 10;

VkPhysicalDeviceMemoryProperties queryMemory(const Instance& instance, VkPhysicalDevice device,
                                             void* more = nullptr) {
  VkPhysicalDeviceMemoryProperties2 properties{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, more};
  instance.vkGetPhysicalDeviceMemoryProperties2(device, &properties);
  return properties.memoryProperties;
}

}  // namespace

std::vector<std::uint32_t> memoryTypesFor(Memory memory, bool isUnified,
                                          const VkPhysicalDeviceMemoryProperties& properties) {
  constexpr VkMemoryPropertyFlags kOrdinary =
      kMappable | VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  const auto has = [&](std::uint32_t type, VkMemoryPropertyFlags flags) {
    return (properties.memoryTypes[type].propertyFlags & flags) == flags;
  };
  const auto heapOf = [&](std::uint32_t type) { return properties.memoryTypes[type].heapIndex; };
  const auto isLocal = [&](std::uint32_t type) {
    return has(type, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
  };
  std::vector<std::uint32_t> types(properties.memoryTypeCount);
  std::iota(types.begin(), types.end(), 0);
  std::erase_if(types, [&](std::uint32_t type) {
    if ((properties.memoryTypes[type].propertyFlags & ~kOrdinary) != 0) return true;
    if (memory == Memory::HostVisible) return !has(type, kMappable);
    return !isLocal(type) && !(isUnified && has(type, kMappable));
  });
  // Among equals, Vulkan lists the faster first.
  std::ranges::stable_sort(types, {}, [&](std::uint32_t type) {
    if (memory == Memory::HostVisible) {
      return std::pair(!has(type, VK_MEMORY_PROPERTY_HOST_CACHED_BIT), isLocal(type));
    }
    return std::pair(has(type, kMappable) != isUnified, !isLocal(type));
  });
  if (memory == Memory::Device && !isUnified && !types.empty()) {
    // Another local heap is the small region that the host can map, which others need.
    const std::uint32_t heap = heapOf(types.front());
    std::erase_if(types, [&](std::uint32_t type) { return heapOf(type) != heap; });
  }
  return types;
}

class Allocator::VulkanBuffer : public Buffer {
 public:
  VulkanBuffer(Allocator& allocator, Memory memory, std::uint32_t type)
      : allocator_(allocator),
        kind_(memory),
        type_(type),
        memory_(allocator.device_),
        buffer_(allocator.device_) {}

  ~VulkanBuffer() override {
    if (bytes_ == 0) return;
    const std::scoped_lock lock(allocator_.mutex_);
    allocator_.buffers_.erase(address_);
    count(-1);
  }

  // False if a buffer cannot have this type of memory, or the driver has none left.
  bool create(std::size_t bytes) {
    const LogicalDevice& device = allocator_.device_;
    const VkBufferCreateInfo buffer{
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
        .size = bytes,
        .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    try {
      buffer_.create(device.vkCreateBuffer, buffer, "create a buffer");
      VkMemoryRequirements needs{};
      device.vkGetBufferMemoryRequirements(device.handle, buffer_.get(), &needs);
      if ((needs.memoryTypeBits >> type_ & 1) == 0) return false;
      const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                            .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
      const VkMemoryAllocateInfo allocation{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                            .pNext = &flags,
                                            .allocationSize = needs.size,
                                            .memoryTypeIndex = type_};
      memory_.create(device.vkAllocateMemory, allocation, "allocate memory");
      check(device.vkBindBufferMemory(device.handle, buffer_.get(), memory_.get(), 0),
            "bind memory");
      if (isMapped()) {
        check(device.vkMapMemory(device.handle, memory_.get(), 0, VK_WHOLE_SIZE, 0, &mapped_),
              "map memory");
      }
    } catch (const Error& error) {
      if (error.status() != KVX_OUT_OF_MEMORY) throw;
      return false;
    }
    start_ = allocator_.addressOf(buffer_.get());
    // lavapipe 25 can report success when its mmap has failed.
    return start_ != UINT64_MAX;
  }

  [[nodiscard]] bool isAligned() const { return start_ % kBufferAlignment == 0; }

  void publish(std::size_t bytes) {
    address_ = roundUp(start_, kBufferAlignment);
    if (mapped_) host_ = static_cast<std::byte*>(mapped_) + (address_ - start_);
    allocator_.buffers_.emplace(address_, Location{buffer_.get(), address_ - start_, bytes, host_});
    bytes_ = bytes;
    count(1);
  }

 private:
  [[nodiscard]] const VkMemoryType& type() const {
    return allocator_.properties_.memoryTypes[type_];
  }

  [[nodiscard]] bool isMapped() const {
    return (type().propertyFlags & kMappable) == kMappable &&
           (kind_ == Memory::HostVisible ||
            allocator_.physical_.capabilities.features.has(Feature::unifiedMemory));
  }

  void count(int sign) const {
    allocator_.allocations_ += sign;
    allocator_.heldInHeaps_.at(type().heapIndex) += sign * bytes_;
    if (kind_ == Memory::Device) allocator_.deviceBytes_ += sign * bytes_;
  }

  Allocator& allocator_;
  Memory kind_;
  std::uint32_t type_;
  Owned<VkDeviceMemory, &LogicalDevice::vkFreeMemory> memory_;
  Owned<VkBuffer, &LogicalDevice::vkDestroyBuffer> buffer_;
  Address start_ = 0;
  void* mapped_ = nullptr;
};

Allocator::Allocator(const LogicalDevice& device, const PhysicalDevice& physical)
    : device_(device),
      physical_(physical),
      properties_(queryMemory(device.instance, physical.handle)) {
  const bool isUnified = physical.capabilities.features.has(Feature::unifiedMemory);
  deviceTypes_ = memoryTypesFor(Memory::Device, isUnified, properties_);
  hostTypes_ = memoryTypesFor(Memory::HostVisible, isUnified, properties_);
}

std::uint64_t Allocator::maxBytes() const {
  const Capabilities& can = physical_.capabilities;
  return std::min(can.maxMemoryAllocationSize, can.maxBufferSize) / kSizeGranule * kSizeGranule;
}

Address Allocator::addressOf(VkBuffer buffer) const {
  const VkBufferDeviceAddressInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                       .buffer = buffer};
  return device_.vkGetBufferDeviceAddress(device_.handle, &info);
}

std::unique_ptr<Allocator::VulkanBuffer> Allocator::tryType(std::size_t bytes, Memory memory,
                                                            std::uint32_t type) {
  // Vulkan promises no alignment of addresses. Where one lacks it, make room to round up.
  for (const std::size_t size : {bytes, bytes + kBufferAlignment}) {
    if (size > maxBytes() || size >= physical_.capabilities.refusedAllocationSize) break;
    auto buffer = std::make_unique<VulkanBuffer>(*this, memory, type);
    if (!buffer->create(size)) break;
    if (size == bytes && !buffer->isAligned()) continue;
    buffer->publish(bytes);
    return buffer;
  }
  return nullptr;
}

std::unique_ptr<Buffer> Allocator::allocate(std::size_t bytes, Memory memory) {
  const std::scoped_lock lock(mutex_);
  const HeapBytes heaps = freeInHeaps();
  const std::uint64_t free = totalFree(heaps);
  const auto refuse = [&](const auto&... why) {
    fail(KVX_OUT_OF_MEMORY, "cannot allocate ", bytes, " bytes on vulkan:", physical_.index,
         ", which has ", free, " free", why...);
  };
  if (bytes > maxBytes()) refuse(" and allows at most ", maxBytes(), " at once");
  if (allocations_ >= physical_.capabilities.maxMemoryAllocationCount) {
    refuse(" and allows only ", allocations_, " allocations");
  }
  const bool onDevice = memory == Memory::Device;
  if (onDevice && bytes > free) refuse();
  for (const std::uint32_t type : onDevice ? deviceTypes_ : hostTypes_) {
    if (onDevice && bytes > heaps.at(properties_.memoryTypes[type].heapIndex)) continue;
    if (auto buffer = tryType(bytes, memory, type)) return buffer;
  }
  refuse(": the driver refused");
  return nullptr;
}

Allocator::HeapBytes Allocator::freeInHeaps() const {
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  // A CPU's budget is the memory that happens to be idle, though its allocations take none at
  // first.
  const bool hasBudget = physical_.hasMemoryBudget && !physical_.capabilities.isCpu;
  if (hasBudget) queryMemory(device_.instance, physical_.handle, &budget);
  HeapBytes free{};
  for (const std::uint32_t type : deviceTypes_) {
    const std::uint32_t heap = properties_.memoryTypes[type].heapIndex;
    free.at(heap) = hasBudget ? excess(budget.heapBudget[heap], budget.heapUsage[heap])
                              : excess(properties_.memoryHeaps[heap].size, heldInHeaps_.at(heap));
  }
  return free;
}

std::uint64_t Allocator::totalFree(const HeapBytes& heaps) const {
  return std::min(std::reduce(heaps.begin(), heaps.end()),
                  excess(physical_.capabilities.memorySize, deviceBytes_));
}

std::uint64_t Allocator::freeBytes() {
  const std::scoped_lock lock(mutex_);
  return totalFree(freeInHeaps());
}

Address Allocator::borrow(VkBuffer buffer, std::size_t bytes) {
  const Address address = addressOf(buffer);
  require(bytes > 0 && bytes <= UINT64_MAX - address, "bytes is ", bytes,
          ", not the buffer's size");
  const std::scoped_lock lock(mutex_);
  const auto below = buffers_.lower_bound(address + bytes - 1);
  require(below == buffers_.end() || below->first + below->second.bytesLeft <= address,
          "the buffer overlaps one that is registered already");
  buffers_.emplace(address, Location{buffer, 0, bytes, nullptr, true});
  return address;
}

void Allocator::giveBack(Address address) {
  const std::scoped_lock lock(mutex_);
  const auto found = buffers_.find(address);
  require(found != buffers_.end() && found->second.isBorrowed,
          "data is not the address of a registered buffer");
  buffers_.erase(found);
}

std::optional<Allocator::Location> Allocator::locate(Address address) {
  const std::scoped_lock lock(mutex_);
  const auto below = buffers_.lower_bound(address);
  if (below == buffers_.end()) return std::nullopt;
  Location location = below->second;
  const std::uint64_t offset = address - below->first;
  if (offset >= location.bytesLeft) return std::nullopt;
  location.offset += offset;
  location.bytesLeft -= offset;
  if (location.host) location.host += offset;
  return location;
}

}  // namespace kvx::runtime::vulkan
