// Where Vulkan keeps the features that must be enabled: in chains of structures, and for many in
// either of two.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "abi/vulkan/capabilities.h"
#include "runtime/device/vulkan/api.h"

namespace kvx::runtime::vulkan {

class Extensions {
 public:
  Extensions(const Instance& instance, VkPhysicalDevice device);
  [[nodiscard]] bool has(std::string_view name) const;

 private:
  std::vector<VkExtensionProperties> listed_;
};

// Sets or clears each feature that Vulkan has a switch for, and leaves the others.
void querySupport(const Instance& instance, VkPhysicalDevice device, const Extensions& extensions,
                  Features& features);

// Those with a switch that `info` leaves off.
Features disabledBy(const VkDeviceCreateInfo& info);

// Turns features on in a VkDeviceCreateInfo, and holds the structures that it adds.
class FeatureRequest : public Resource {
 public:
  explicit FeatureRequest(Features wanted);

  // With commas between them.
  [[nodiscard]] const std::string& featureNames() const { return featureNames_; }
  [[nodiscard]] const std::string& extensionNames() const { return extensionNames_; }

  // A structure that is in the chain already is changed in place, as Vulkan allows only one.
  void addTo(VkDeviceCreateInfo& info);

  // Large enough for any of the structures.
  struct Storage {
    VkStructureType type;
    void* next = nullptr;
    std::array<VkBool32, sizeof(VkPhysicalDeviceFeatures) / sizeof(VkBool32) + 1> switches{};
  };

 private:
  Features wanted_;
  std::vector<const char*> extensions_;
  std::string featureNames_, extensionNames_;
  std::deque<Storage> structures_;
  std::deque<std::vector<const char*>> lists_;
};

}  // namespace kvx::runtime::vulkan
