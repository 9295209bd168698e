#include "runtime/device/vulkan/features.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

namespace kvx::runtime::vulkan {
namespace {

struct Place {
  VkStructureType type = VK_STRUCTURE_TYPE_MAX_ENUM;
  std::size_t offset = 0;
};

struct Switch {
  Feature feature;
  const char* extension;  // null if Vulkan 1.2 has it
  Place own;
  Place gathered;  // in the structure of the version that took it in, if one has
};

// clang-format off
#define KVX_PLACE(type, TYPE, name) \
  Place{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##TYPE, offsetof(VkPhysicalDevice##type, name)}
#define KVX_CORE(name) Switch{Feature::name, nullptr, KVX_PLACE(Features2, FEATURES_2, features.name)}
#define KVX_PROMOTED(name, extension, type, TYPE, minor) \
  Switch{Feature::name, extension, KVX_PLACE(type##Features, TYPE##_FEATURES, name), \
         KVX_PLACE(Vulkan1##minor##Features, VULKAN_1_##minor##_FEATURES, name)}
#define KVX_KHR(name, type, TYPE) \
  Switch{Feature::name, VK_KHR_##TYPE##_EXTENSION_NAME, KVX_PLACE(type##FeaturesKHR, TYPE##_FEATURES_KHR, name)}

constexpr const char* kSizeControl = VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME;
constexpr std::array kSwitches{
    KVX_CORE(shaderInt64),
    KVX_CORE(shaderInt16),
    KVX_PROMOTED(storageBuffer16BitAccess, nullptr, 16BitStorage, 16BIT_STORAGE, 1),
    KVX_PROMOTED(bufferDeviceAddress, nullptr, BufferDeviceAddress, BUFFER_DEVICE_ADDRESS, 2),
    KVX_PROMOTED(timelineSemaphore, nullptr, TimelineSemaphore, TIMELINE_SEMAPHORE, 2),
    KVX_PROMOTED(shaderFloat16, nullptr, ShaderFloat16Int8, SHADER_FLOAT16_INT8, 2),
    KVX_PROMOTED(vulkanMemoryModel, nullptr, VulkanMemoryModel, VULKAN_MEMORY_MODEL, 2),
    KVX_PROMOTED(vulkanMemoryModelDeviceScope, nullptr, VulkanMemoryModel, VULKAN_MEMORY_MODEL, 2),
    KVX_PROMOTED(subgroupSizeControl, kSizeControl, SubgroupSizeControl, SUBGROUP_SIZE_CONTROL, 3),
    KVX_PROMOTED(computeFullSubgroups, kSizeControl, SubgroupSizeControl, SUBGROUP_SIZE_CONTROL, 3),
    KVX_KHR(cooperativeMatrix, CooperativeMatrix, COOPERATIVE_MATRIX),
    KVX_KHR(shaderBFloat16Type, ShaderBfloat16, SHADER_BFLOAT16),
    KVX_KHR(shaderBFloat16CooperativeMatrix, ShaderBfloat16, SHADER_BFLOAT16)};
// clang-format on

constexpr VkStructureType kCore = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2;
constexpr std::size_t kCoreOffset = offsetof(VkPhysicalDeviceFeatures2, features);
static_assert(sizeof(FeatureRequest::Storage) >= sizeof(VkPhysicalDeviceFeatures2));

VkBool32* at(const void* structure, std::size_t offset) {
  return reinterpret_cast<VkBool32*>(static_cast<std::byte*>(const_cast<void*>(structure)) +
                                     offset);
}

// Null if the chain has neither of the switch's structures.
VkBool32* find(const void* chain, const Switch& wanted) {
  while (chain != nullptr) {
    VkBaseInStructure link{};
    std::memcpy(&link, chain, sizeof link);
    for (const Place place : {wanted.own, wanted.gathered}) {
      if (link.sType == place.type) return at(chain, place.offset);
    }
    chain = link.pNext;
  }
  return nullptr;
}

bool contains(std::span<const char* const> names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::span<const char* const> extensionsOf(const VkDeviceCreateInfo& info) {
  return {info.ppEnabledExtensionNames, info.enabledExtensionCount};
}

void list(std::string& names, const char* name) { (names += names.empty() ? "" : ",") += name; }

}  // namespace

Extensions::Extensions(const Instance& instance, VkPhysicalDevice device)
    : listed_(enumerate<VkExtensionProperties>([&](auto* count, VkExtensionProperties* to) {
        instance.vkEnumerateDeviceExtensionProperties(device, nullptr, count, to);
      })) {}

bool Extensions::has(std::string_view name) const {
  return std::ranges::any_of(listed_, [&](const auto& each) { return each.extensionName == name; });
}

void querySupport(const Instance& instance, VkPhysicalDevice device, const Extensions& extensions,
                  Features& features) {
  for (const Switch& each : kSwitches) {
    features.set(each.feature, false);
    if (each.extension && !extensions.has(each.extension)) continue;
    FeatureRequest::Storage own{each.own.type};
    VkPhysicalDeviceFeatures2 core{kCore, each.own.type == kCore ? nullptr : &own};
    instance.vkGetPhysicalDeviceFeatures2(device, &core);
    features.set(each.feature, *find(&core, each) != VK_FALSE);
  }
}

Features disabledBy(const VkDeviceCreateInfo& info) {
  Features disabled;
  for (const Switch& each : kSwitches) {
    const VkBool32* value = find(info.pNext, each);
    if (each.own.type == kCore && info.pEnabledFeatures) {
      value = at(info.pEnabledFeatures, each.own.offset - kCoreOffset);
    }
    // Vulkan 1.3's own structure needs no extension.
    const bool isCore = !each.extension || find(info.pNext, {.own = each.gathered});
    disabled.set(each.feature, !value || *value == VK_FALSE ||
                                   !(isCore || contains(extensionsOf(info), each.extension)));
  }
  return disabled;
}

FeatureRequest::FeatureRequest(Features wanted) : wanted_(wanted) {
  for (const Switch& each : kSwitches) {
    if (!wanted.has(each.feature)) continue;
    list(featureNames_, nameOf(each.feature));
    if (!each.extension || contains(extensions_, each.extension)) continue;
    extensions_.push_back(each.extension);
    list(extensionNames_, each.extension);
  }
}

void FeatureRequest::addTo(VkDeviceCreateInfo& info) {
  for (const Switch& each : kSwitches) {
    if (!wanted_.has(each.feature)) continue;
    if (!find(info.pNext, each)) {
      Storage& added = structures_.emplace_back(each.own.type, const_cast<void*>(info.pNext));
      info.pNext = &added;
      if (each.own.type == kCore && info.pEnabledFeatures) {
        std::memcpy(added.switches.data(), info.pEnabledFeatures, sizeof *info.pEnabledFeatures);
        info.pEnabledFeatures = nullptr;
      }
    }
    *find(info.pNext, each) = VK_TRUE;
  }

  const std::span theirs = extensionsOf(info);
  std::vector<const char*>& names = lists_.emplace_back(theirs.begin(), theirs.end());
  for (const char* extension : extensions_) {
    if (!contains(names, extension)) names.push_back(extension);
  }
  info.enabledExtensionCount = names.size();
  info.ppEnabledExtensionNames = names.data();
}

}  // namespace kvx::runtime::vulkan
