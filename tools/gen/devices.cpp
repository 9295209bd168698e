#include "tools/gen/devices.h"

#include <llvm/Support/FormatVariadic.h>

#include <nlohmann/json.hpp>

#include "abi/vulkan/description.h"
#include "codegen/embedded.h"
#include "codegen/targets/cuda/nvrtc.h"
#include "runtime/device/cuda/api.h"
#include "runtime/device/device.h"
#include "runtime/device/vulkan/driver.h"
#include "runtime/device/vulkan/loader.h"
#include "runtime/error.h"
#include "tools/gen/nearest_target.h"

namespace kvx::gen {
namespace {

// Calls `use(index)` until there are no more devices, and `refused(index, why)` for the unusable.
void forEachDevice(llvm::function_ref<void(unsigned)> use,
                   llvm::function_ref<void(unsigned, const char*)> refused) {
  for (unsigned index = 0;; ++index) {
    try {
      use(index);
    } catch (const runtime::Error& error) {
      if (error.status() == KVX_NOT_FOUND) return;
      if (error.status() != KVX_INCOMPATIBLE) throw;
      refused(index, error.what());
    }
  }
}

std::string pathLine(llvm::StringRef target, llvm::StringRef verdict) {
  return llvm::formatv("  {0,-31} {1}\n", target, verdict);
}

std::string bfloat16Note(vulkan::Path path, const VulkanDevice& device) {
  const std::string obstacle = path == vulkan::Path::Matrix ? obstacleToBfloat16(device) : "";
  return obstacle.empty() ? "" : "; not for bf16: " + obstacle;
}

std::string pathLines(const VulkanDevice& device, std::string first, const std::string& later) {
  std::string text;
  for (const vulkan::PathTarget& target : rankPaths(device)) {
    const std::string obstacle = obstacleTo(target, device);
    text += pathLine(target.name(), obstacle.empty() ? std::exchange(first, later) +
                                                           bfloat16Note(target.path, device)
                                                     : "no: " + obstacle);
  }
  return text;
}

// Those that kvx can use.
std::vector<VulkanDevice> presentVulkanDevices() {
  std::vector<VulkanDevice> devices;
  std::optional<runtime::vulkan::Instance> instance;
  forEachDevice(
      [&](unsigned index) {
        if (!instance) instance.emplace();
        devices.push_back(findPhysicalDevice(*instance, index).capabilities);
      },
      [](unsigned, const char*) {});
  return devices;
}

// The paths that a device needs if it can have them: its best, its best for bf16, and those that
// remain if an engine leaves features off.
std::vector<vulkan::PathTarget> usualTargetsOf(const VulkanDevice& device) {
  std::vector<vulkan::PathTarget> targets;
  bool hasBest = false;
  for (const vulkan::PathTarget& target : rankPaths(device)) {
    if (!obstacleTo(target, device).empty() || (hasBest && target.lanes > 0)) continue;
    targets.push_back(target);
    // A description that is silent about NVIDIA's matrices may be of any other device.
    hasBest = hasBest || target.path != vulkan::Path::Matrix ||
              (obstacleToBfloat16(device).empty() && !device.tileShapes.all());
  }
  return targets;
}

// Of all the devices, the portable one first.
std::vector<std::string> targetNamesFor(llvm::ArrayRef<VulkanDevice> devices) {
  llvm::for_each(devices, runtime::vulkan::requirePortablePath);
  std::vector<vulkan::PathTarget> targets;
  for (const VulkanDevice& device : devices) llvm::append_range(targets, usualTargetsOf(device));
  std::ranges::stable_sort(targets, {}, &vulkan::PathTarget::path);
  std::vector<std::string> names;
  for (const vulkan::PathTarget& target : targets) {
    if (!llvm::is_contained(names, target.name())) names.push_back(target.name());
  }
  return names;
}

// The CUDA GPUs, or else the path that each Vulkan device takes once it has checked itself.
Wanted bestPresent() {
  Wanted best{presentCudaTargets()};
  if (!best.names.empty()) return best;
  forEachDevice(
      [&](unsigned index) {
        const std::string id = "vulkan:" + std::to_string(index);
        best.names.push_back(runtime::openDriver(id)->properties().target);
        best.devices.push_back(findVulkanDevice(id));
      },
      [](unsigned, const char*) {});
  return best;
}

}  // namespace

std::vector<std::string> presentCudaTargets() {
  std::vector<std::string> names;
  forEachDevice(
      [&](unsigned index) {
        const int capability = runtime::cuda::capabilityOf(runtime::cuda::findDevice(index));
        // An older GPU is left to Vulkan.
        if (capability >= 80) names.push_back(nearestTarget("sm_" + std::to_string(capability)));
      },
      [](unsigned, const char*) {});
  return names;
}

VulkanDevice findVulkanDevice(const std::string& name) {
  if (llvm::StringRef number = name; number.consume_front("vulkan:")) {
    unsigned index = 0;
    requireInput(!number.getAsInteger(10, index), "unknown device '", name, "'; expected vulkan:N");
    return findPhysicalDevice(runtime::vulkan::Instance(), index).capabilities;
  }
  std::string shipped;
  for (const ShippedFile& file : shippedDevices()) {
    if (file.name == name) return vulkan::parseDescription(file.text, name);
    shipped += ", " + file.name.str();
  }
  std::error_code unknown;
  requireInput(std::filesystem::exists(name, unknown) || unknown, "device '", name,
               "' is no file, and not one of vulkan:N", shipped);
  VulkanDevice device = vulkan::readDescription(name);
  if (device.name.empty()) device.name = name;
  return device;
}

Wanted resolveWanted(llvm::ArrayRef<std::string> targets, llvm::ArrayRef<std::string> forDevices) {
  Wanted wanted;
  for (const std::string& name : targets) {
    llvm::append_range(wanted.names, expandTargetName(nearestTargetIfPlausible(name)));
  }
  llvm::transform(forDevices, std::back_inserter(wanted.devices), findVulkanDevice);
  if (!wanted.names.empty()) return wanted;
  if (forDevices.empty()) wanted = {presentCudaTargets(), presentVulkanDevices()};
  llvm::append_range(wanted.names, targetNamesFor(wanted.devices));
  requireInput(!wanted.names.empty(),
               "no CUDA or Vulkan device is present that kvx can use; to compile for another "
               "machine, pass --target, such as sm_90 or vulkan; ",
               runtime::vulkan::adviceOnDrivers());
  return wanted;
}

std::string printWanted(llvm::ArrayRef<std::string> targets,
                        llvm::ArrayRef<std::string> forDevices) {
  const Wanted wanted =
      targets.empty() && forDevices.empty() ? bestPresent() : resolveWanted(targets, forDevices);
  nlohmann::ordered_json printed = {{"version", 1},
                                    {"targets", wanted.names},
                                    {"devices", nlohmann::ordered_json::array()},
                                    {"nvrtc", nullptr}};
  for (const VulkanDevice& device : wanted.devices) {
    printed["devices"].push_back(nlohmann::ordered_json::parse(printDescription(device)));
  }
  if (llvm::any_of(wanted.names, [](const auto& name) { return name.starts_with("sm_"); })) {
    if (const auto nvrtc = llvm::expectedToOptional(describeNvrtc())) {
      printed["nvrtc"] = {{"version", nvrtc->version}, {"file", nvrtc->file}};
    }
  }
  return printed.dump(2) + "\n";
}

void fitTo(llvm::ArrayRef<VulkanDevice> devices, Target& target) {
  const auto path = vulkan::PathTarget::named(target.name);
  if (!path) return;
  const auto canTake = [&](const VulkanDevice& device) {
    return obstacleTo(*path, device).empty();
  };
  const auto lower = [](int& limit, std::uint64_t to) {
    limit = static_cast<int>(std::min<std::uint64_t>(limit, to));
  };
  for (const VulkanDevice& device : devices) {
    // A CPU beside a GPU should not shrink the kernels that only the GPU runs.
    if (!canTake(device) && llvm::any_of(devices, canTake)) continue;
    lower(target.sharedPerBlock, device.maxComputeSharedMemorySize);
    lower(target.threadsPerBlock, device.maxComputeWorkGroupInvocations);
    // With vectors of 512 bits on a CPU without AVX-512, lavapipe rounds halves away from zero.
    if (device.name.starts_with("llvmpipe") && device.subgroupSizes == 16) {
      target.hasRoundEven = false;
    }
  }
}

std::string listDevices() {
  std::string text;
  for (const std::string backend : {"cuda:", "vulkan:"}) {
    forEachDevice(
        [&](unsigned index) {
          const auto driver = runtime::openDriver(backend + std::to_string(index));
          const runtime::DeviceProperties& device = driver->properties();
          text += llvm::formatv("{0}  {1} ({2}){3}\n", device.id, device.name, device.driverVersion,
                                device.isCpu ? ", a CPU" : "");
          const auto* opened = dynamic_cast<runtime::vulkan::VulkanDriver*>(driver.get());
          text += opened ? pathLines(opened->capabilities(), "taken", "possible")
                         : pathLine(nearestTarget(device.target), "taken");
        },
        [&](unsigned index, const char* why) {
          text += llvm::formatv("{0}{1}  unusable: {2}\n", backend, index, why);
        });
  }
  if (!text.empty()) return text;
  return "no CUDA or Vulkan device is present; " + runtime::vulkan::adviceOnDrivers() + "\n";
}

std::string listPaths(const VulkanDevice& described) {
  return described.name + "\n" + pathLines(described, "not ruled out", "not ruled out");
}

}  // namespace kvx::gen
