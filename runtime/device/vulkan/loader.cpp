#include "runtime/device/vulkan/loader.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "runtime/device/origin.h"
#include "runtime/error.h"

namespace kvx::runtime::vulkan {
namespace {

constexpr const char* kLoaderName = "libvulkan.so.1";

bool isSet(const char* variable) {
  const char* value = secure_getenv(variable);
  return value && *value;
}

// Empty unless the active conda environment has it. Activation does not tell dlopen where to look.
std::string condaLibrary(const char* name) {
  if (!isSet("CONDA_PREFIX")) return {};
  const std::string path = concat(secure_getenv("CONDA_PREFIX"), "/lib/", name);
  return access(path.c_str(), R_OK) == 0 ? path : "";
}

// Null on failure. Never closed: drivers and layers may keep threads running.
PFN_vkGetInstanceProcAddr openEntryPoint(const char* file, const char* name) {
  void* library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
  return reinterpret_cast<PFN_vkGetInstanceProcAddr>(library ? dlsym(library, name) : nullptr);
}

struct CondaLavapipe {
  PFN_vkGetInstanceProcAddr entryPoint = nullptr;
  std::string problem;  // if it is installed, and cannot be loaded
};

// conda-forge's loader looks in its own environment only where XDG_DATA_DIRS is unset, and desktops
// set that. So the driver is handed to it, unless the user has chosen the drivers.
CondaLavapipe openCondaLavapipe() {
  constexpr std::array kChoices{"VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_LOADER_DRIVERS_SELECT",
                                "VK_LOADER_DRIVERS_DISABLE"};
  const std::string file = condaLibrary("libvulkan_lvp.so");
  // A system's loader may be too old to take a driver in this way.
  if (file.empty() || condaLibrary(kLoaderName).empty() || std::ranges::any_of(kChoices, isSet)) {
    return {};
  }
  const auto entryPoint = openEntryPoint(file.c_str(), "vk_icdGetInstanceProcAddr");
  return {entryPoint, entryPoint ? "" : dlerror()};
}

PFN_vkGetInstanceProcAddr openLoader(const char* file) {
  if (const auto loader = openEntryPoint(file, "vkGetInstanceProcAddr")) return loader;
  const std::string cause = dlerror();
  fail(KVX_NOT_FOUND, "there is no Vulkan loader (", cause, "); ", adviceOnDrivers());
}

VkInstance createInstance() {
  const PFN_vkGetInstanceProcAddr loader = openOwnLoader();
  // Devices need only kApiVersion; this lets those that have more load newer SPIR-V.
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pEngineName = "kvx",
                                      .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                            .pApplicationInfo = &application};
  const VkDirectDriverLoadingInfoLUNARG lavapipe{
      .sType = VK_STRUCTURE_TYPE_DIRECT_DRIVER_LOADING_INFO_LUNARG,
      .pfnGetInstanceProcAddr = openCondaLavapipe().entryPoint};
  const VkDirectDriverLoadingListLUNARG added{
      .sType = VK_STRUCTURE_TYPE_DIRECT_DRIVER_LOADING_LIST_LUNARG,
      .mode = VK_DIRECT_DRIVER_LOADING_MODE_INCLUSIVE_LUNARG,
      .driverCount = 1,
      .pDrivers = &lavapipe};
  const char* extension = VK_LUNARG_DIRECT_DRIVER_LOADING_EXTENSION_NAME;
  if (lavapipe.pfnGetInstanceProcAddr) {
    info.pNext = &added;
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &extension;
  }
  const auto create = reinterpret_cast<PFN_vkCreateInstance>(loader(nullptr, "vkCreateInstance"));
  VkInstance instance = VK_NULL_HANDLE;
  const VkResult result = create(&info, nullptr, &instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) {
    fail(KVX_NOT_FOUND, "there is no Vulkan driver; ", adviceOnDrivers());
  }
  check(result, "start");
  return instance;
}

}  // namespace

PFN_vkGetInstanceProcAddr openSystemLoader() { return openLoader(kLoaderName); }

PFN_vkGetInstanceProcAddr openOwnLoader() {
  const std::string conda = condaLibrary(kLoaderName);
  return openLoader(conda.empty() ? kLoaderName : conda.c_str());
}

VkInstance createOwnInstance() {
  // Drivers are unloaded with the last instance. NVIDIA's is reported to number lanes wrongly after
  // about ten such rounds, so one instance stays.
  [[maybe_unused]] static auto* const kKeepsDriversLoaded = createInstance();
  static const Origin kStart;
  kStart.requireThisProcess("Vulkan was started");
  return createInstance();
}

std::string adviceOnDrivers() {
  if (const std::string problem = openCondaLavapipe().problem; !problem.empty()) {
    return "the conda environment's lavapipe cannot be loaded: " + problem;
  }
  return "to run on the CPU, do `conda create -n kvx-cpu -c conda-forge mesa-lavapipe "
         "libvulkan-loader gcc` and `conda activate kvx-cpu`";
}

}  // namespace kvx::runtime::vulkan
