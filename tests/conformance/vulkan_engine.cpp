#include "tests/conformance/vulkan_engine.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <format>
#include <map>
#include <span>

#include "tests/conformance/tensor.h"
#include "tests/support/process.h"

// The driver's own function.
#define REAL(name) reinterpret_cast<PFN_##name>(loader()(instance, #name))

namespace kvx::conformance {
namespace {

constexpr const char* kDescriptionVariable = "KVX_VULKAN_DEVICE_FILE";

VkInstance instance = VK_NULL_HANDLE;  // one for all engines, as drivers dislike many in turn

PFN_vkGetInstanceProcAddr loader() {
  static void* const kSymbol = dlsym(dlopen("libvulkan.so.1", RTLD_NOW), "vkGetInstanceProcAddr");
  return reinterpret_cast<PFN_vkGetInstanceProcAddr>(kSymbol);
}

void mustSucceed(VkResult result, std::source_location where = std::source_location::current()) {
  if (result != VK_SUCCESS) stop(std::format("VkResult {}", static_cast<int>(result)), where);
}

namespace spied {

bool lastIsRefused = false;  // of the allocations

PFN_vkVoidFunction vkGetDeviceProcAddr(VkDevice device, const char* name);

VkResult vkQueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo* submits, VkFence fence) {
  ++spy.submits;
  EXPECT_TRUE(spy.isLocked) << "kvx submitted without the queue's lock";
  if (spy.fault == Spy::Fault::None) return REAL(vkQueueSubmit)(queue, count, submits, fence);
  return VK_SUCCESS;
}

VkResult vkWaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo* info, uint64_t timeout) {
  EXPECT_NE(timeout, UINT64_MAX) << "kvx would wait for ever";
  if (spy.fault != Spy::Fault::None) {
    return spy.fault == Spy::Fault::Lost ? VK_ERROR_DEVICE_LOST : VK_TIMEOUT;
  }
  const VkResult result = REAL(vkWaitSemaphores)(device, info, timeout);
  if (result == VK_SUCCESS) spy.waitedFor = std::max(spy.waitedFor, *info->pValues);
  return result;
}

VkResult vkGetSemaphoreCounterValue(VkDevice device, VkSemaphore semaphore, uint64_t* value) {
  const VkResult result = REAL(vkGetSemaphoreCounterValue)(device, semaphore, value);
  if (spy.lags) *value = std::min(*value, spy.waitedFor);
  return result;
}

VkResult vkAllocateCommandBuffers(VkDevice device, const VkCommandBufferAllocateInfo* info,
                                  VkCommandBuffer* buffers) {
  spy.commandBuffers += static_cast<int>(info->commandBufferCount);
  return REAL(vkAllocateCommandBuffers)(device, info, buffers);
}

VkResult vkAllocateMemory(VkDevice device, const VkMemoryAllocateInfo* info,
                          const VkAllocationCallbacks* callbacks, VkDeviceMemory* memory) {
  ++spy.allocations;
  spy.largestAllocation = std::max(spy.largestAllocation, info->allocationSize);
  lastIsRefused = info->allocationSize > spy.refusesAbove;
  if (lastIsRefused && !spy.refusesOnlyToMap) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  return REAL(vkAllocateMemory)(device, info, callbacks, memory);
}

VkResult vkMapMemory(VkDevice device, VkDeviceMemory memory, VkDeviceSize offset, VkDeviceSize size,
                     VkMemoryMapFlags flags, void** data) {
  if (lastIsRefused) return VK_ERROR_MEMORY_MAP_FAILED;
  return REAL(vkMapMemory)(device, memory, offset, size, flags, data);
}

void vkCmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
  ++spy.dispatches;
  spy.largestGrid = std::max(spy.largestGrid, x);
  REAL(vkCmdDispatch)(commands, x, y, z);
}

void vkCmdCopyBuffer(VkCommandBuffer commands, VkBuffer from, VkBuffer to, uint32_t count,
                     const VkBufferCopy* regions) {
  ++spy.copies;
  REAL(vkCmdCopyBuffer)(commands, from, to, count, regions);
}

VkResult vkCreatePipelineCache(VkDevice device, const VkPipelineCacheCreateInfo* info,
                               const VkAllocationCallbacks* callbacks, VkPipelineCache* cache) {
  spy.savedPipelineBytes.push_back(info->initialDataSize);
  return REAL(vkCreatePipelineCache)(device, info, callbacks, cache);
}

VkResult vkCreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                  const VkComputePipelineCreateInfo* info,
                                  const VkAllocationCallbacks* callbacks, VkPipeline* pipelines) {
  const auto* size =
      static_cast<const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo*>(info->stage.pNext);
  spy.pinnedSubgroups.push_back(size ? size->requiredSubgroupSize : 0);
  return REAL(vkCreateComputePipelines)(device, cache, count, info, callbacks, pipelines);
}

VkResult vkCreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo* info,
                              const VkAllocationCallbacks* callbacks, VkShaderModule* module) {
  const std::string_view code(reinterpret_cast<const char*>(info->pCode), info->codeSize);
  const auto has = [&](std::string_view text) { return code.find(text) != code.npos; };
  // The matrix path's first check is the only one that takes an instruction from GLSL's set.
  if (spy.boastsOfMatrices && has("check") && has("GLSL.std.450")) return VK_ERROR_UNKNOWN;
  return REAL(vkCreateShaderModule)(device, info, callbacks, module);
}

void vkGetPhysicalDeviceProperties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2* all) {
  REAL(vkGetPhysicalDeviceProperties2)(device, all);
  auto* control = static_cast<VkPhysicalDeviceSubgroupSizeControlProperties*>(all->pNext);
  if (spy.boastsOfMatrices && control &&
      control->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES) {
    control->maxSubgroupSize = std::max(control->maxSubgroupSize, 32U);
  }
}

VkResult vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR(
    VkPhysicalDevice device, uint32_t* count, VkCooperativeMatrixPropertiesKHR* shapes) {
  const VkResult result =
      REAL(vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)(device, count, shapes);
  if (spy.boastsOfMatrices && shapes && *count > 0) {
    constexpr VkComponentTypeKHR kHalf = VK_COMPONENT_TYPE_FLOAT16_KHR;
    constexpr VkComponentTypeKHR kFloat = VK_COMPONENT_TYPE_FLOAT32_KHR;
    *shapes = {shapes->sType,        nullptr, 16, 8, 16, kHalf, kHalf, kFloat, kFloat, 0,
               VK_SCOPE_SUBGROUP_KHR};
  }
  return result;
}

PFN_vkVoidFunction find(std::string_view name) {
#define SPIED(function)                                       \
  {                                                           \
    #function, reinterpret_cast<PFN_vkVoidFunction>(function) \
  }
  static const std::map<std::string_view, PFN_vkVoidFunction> kSpied{
      SPIED(vkGetDeviceProcAddr),
      SPIED(vkQueueSubmit),
      SPIED(vkWaitSemaphores),
      SPIED(vkGetSemaphoreCounterValue),
      SPIED(vkAllocateCommandBuffers),
      SPIED(vkAllocateMemory),
      SPIED(vkMapMemory),
      SPIED(vkCmdDispatch),
      SPIED(vkCmdCopyBuffer),
      SPIED(vkCreatePipelineCache),
      SPIED(vkCreateComputePipelines),
      SPIED(vkCreateShaderModule),
      SPIED(vkGetPhysicalDeviceProperties2),
      SPIED(vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)};
#undef SPIED
  return kSpied.contains(name) ? kSpied.at(name) : nullptr;
}

PFN_vkVoidFunction vkGetDeviceProcAddr(VkDevice device, const char* name) {
  return find(name) ? find(name) : REAL(vkGetDeviceProcAddr)(device, name);
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance asked, const char* name) {
  return find(name) ? find(name) : loader()(asked, name);
}

}  // namespace spied

VkPhysicalDevice physicalDeviceUnderTest() {
  kvx_device_info info{.struct_size = sizeof info};
  conformance::must(kvx_device_get_info(device(), &info));
  std::vector<VkPhysicalDevice> devices(64);
  uint32_t count = devices.size();
  mustSucceed(REAL(vkEnumeratePhysicalDevices)(instance, &count, devices.data()));
  for (VkPhysicalDevice each : std::span(devices).first(count)) {
    VkPhysicalDeviceProperties properties{};
    REAL(vkGetPhysicalDeviceProperties)(each, &properties);
    if (std::string_view(properties.deviceName) == info.name) return each;
  }
  stop("the engine's instance lacks the device under test");
}

}  // namespace

Engine::Engine(const EngineSetup& setup) : usual_(environment.device) {
  spy = {.boastsOfMatrices = setup.boastsOfMatrices};
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .apiVersion = VK_API_VERSION_1_2};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                  .pApplicationInfo = &application};
  if (!instance) mustSucceed(REAL(vkCreateInstance)(&info, nullptr, &instance));
  options_.get_instance_proc_addr = spied::vkGetInstanceProcAddr;
  options_.instance = instance;
  options_.physical_device = physicalDeviceUnderTest();
  options_.lock_queue = [](void*) { spy.isLocked = true; };
  options_.unlock_queue = [](void*) { spy.isLocked = false; };
  createDevice(setup);

  const std::string file = std::format("{}kvx-device-{}.json", testing::TempDir(), getpid());
  support::writeFile(
      file, std::format(R"({{{}{}"version": 1}})", setup.limits, setup.limits.empty() ? "" : ", "));
  setenv(kDescriptionVariable, file.c_str(), 1);
  kvx_vulkan_options options = options_;
  options.pipeline_folder = setup.pipelineFolder.c_str();
  kvx_device* opened = nullptr;
  status_ = kvx_vulkan_device_open(&options, &opened);
  unsetenv(kDescriptionVariable);
  std::filesystem::remove(file);
  freeSpareMemory();
  environment.device = {opened, kvx_device_release};
}

void Engine::createDevice(const EngineSetup& setup) {
  queueInfo_.queueCount = 1;
  queueInfo_.pQueuePriorities = &priority_;
  info_.pNext = &features_;
  info_.queueCreateInfoCount = 1;
  info_.pQueueCreateInfos = &queueInfo_;
  conformance::must(kvx_vulkan_needs_create(&options_, &needs_));
  conformance::must(kvx_vulkan_needs_enable(needs_, &info_));
  if (setup.changeFeatures) setup.changeFeatures(features_);
  mustSucceed(REAL(vkCreateDevice)(options_.physical_device, &info_, nullptr, &options_.device));
  options_.create_info = &info_;
  const VkCommandPoolCreateInfo pool{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO};
  mustSucceed(REAL(vkCreateCommandPool)(options_.device, &pool, nullptr, &pool_));
}

Engine::~Engine() {
  freeSpareMemory();
  environment.device = usual_;
  kvx_vulkan_needs_release(needs_);
  // kvx leaves its objects to a device that may still be using them.
  if (spy.fault == Spy::Fault::Hung) return;
  REAL(vkDeviceWaitIdle)(options_.device);
  for (const auto [buffer, memory] : buffers_) {
    REAL(vkDestroyBuffer)(options_.device, buffer, nullptr);
    REAL(vkFreeMemory)(options_.device, memory, nullptr);
  }
  REAL(vkDestroyCommandPool)(options_.device, pool_, nullptr);
  REAL(vkDestroyDevice)(options_.device, nullptr);
}

VkCommandBuffer Engine::record(const std::function<void(VkCommandBuffer)>& commands) {
  const VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                         .commandPool = pool_,
                                         .commandBufferCount = 1};
  VkCommandBuffer buffer = VK_NULL_HANDLE;
  mustSucceed(REAL(vkAllocateCommandBuffers)(options_.device, &info, &buffer));
  const VkCommandBufferBeginInfo begin{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                       .flags = VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT};
  mustSucceed(REAL(vkBeginCommandBuffer)(buffer, &begin));
  commands(buffer);
  mustSucceed(REAL(vkEndCommandBuffer)(buffer));
  return buffer;
}

void Engine::submit(VkCommandBuffer commands) {
  VkQueue queue = VK_NULL_HANDLE;
  REAL(vkGetDeviceQueue)(options_.device, 0, 0, &queue);
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .commandBufferCount = 1,
                          .pCommandBuffers = &commands};
  mustSucceed(REAL(vkQueueSubmit)(queue, 1, &info, VK_NULL_HANDLE));
}

VkBuffer Engine::createBuffer(VkDeviceSize bytes) {
  auto& [buffer, memory] = buffers_.emplace_back();
  const VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                .size = bytes,
                                .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                                         VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                         VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  mustSucceed(REAL(vkCreateBuffer)(options_.device, &info, nullptr, &buffer));
  VkMemoryRequirements needs{};
  REAL(vkGetBufferMemoryRequirements)(options_.device, buffer, &needs);
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo allocation{
      VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
      static_cast<uint32_t>(std::countr_zero(needs.memoryTypeBits))};
  mustSucceed(REAL(vkAllocateMemory)(options_.device, &allocation, nullptr, &memory));
  mustSucceed(REAL(vkBindBufferMemory)(options_.device, buffer, memory, 0));
  return buffer;
}

void Engine::startFault(Spy::Fault fault) {
  mustSucceed(REAL(vkDeviceWaitIdle)(options_.device));
  spy.fault = fault;
}

}  // namespace kvx::conformance
