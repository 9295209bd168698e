// An engine's Vulkan device, which is the device under test for as long as it lives. kvx gets its
// entry points through a spy, which counts its calls and can make them fail.
#pragma once

#define VK_NO_PROTOTYPES
#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "kvx/kvx_vulkan.h"
#include "tests/conformance/environment.h"

namespace kvx::conformance {

struct Spy {
  enum class Fault : std::uint8_t { None, Lost, Hung };

  int submits = 0, dispatches = 0, copies = 0, allocations = 0, commandBuffers = 0;
  bool isLocked = false;
  std::uint32_t largestGrid = 0;
  VkDeviceSize largestAllocation = 0;
  std::vector<std::uint32_t> pinnedSubgroups;   // of each pipeline; 0 if it was not pinned
  std::vector<std::size_t> savedPipelineBytes;  // that each was offered

  VkDeviceSize refusesAbove = UINT64_MAX;
  bool refusesOnlyToMap = false;
  Fault fault = Fault::None;
  // Admits to having finished only what was waited for, as a device that is far behind would.
  bool lags = false;
  std::uint64_t waitedFor = 0;
  // Says that it has all that the matrix path needs, and then compiles no such module.
  bool boastsOfMatrices = false;
};
inline Spy spy;

struct EngineSetup {
  std::string limits;  // members of a device description
  std::string pipelineFolder;
  bool boastsOfMatrices = false;
  // Runs after kvx has added its needs, and may change the structure of Vulkan 1.2's features.
  std::function<void(VkPhysicalDeviceVulkan12Features&)> changeFeatures;
};

class Engine {
 public:
  explicit Engine(const EngineSetup& setup = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // Of the call that opened it; the rest needs that to have succeeded.
  [[nodiscard]] kvx_status status() const { return status_; }
  [[nodiscard]] const kvx_vulkan_options& options() const { return options_; }
  [[nodiscard]] const kvx_vulkan_needs* needs() const { return needs_; }

  VkCommandBuffer record(const std::function<void(VkCommandBuffer)>& commands);
  void submit(VkCommandBuffer commands);
  VkBuffer createBuffer(VkDeviceSize bytes);
  // Everything that was submitted has really ended, whatever kvx is told from now on.
  void startFault(Spy::Fault fault);

 private:
  void createDevice(const EngineSetup& setup);

  std::shared_ptr<kvx_device> usual_;
  kvx_vulkan_options options_{.struct_size = sizeof options_};
  kvx_vulkan_needs* needs_ = nullptr;
  float priority_ = 1;
  VkDeviceQueueCreateInfo queueInfo_{VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO};
  VkPhysicalDeviceVulkan12Features features_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkDeviceCreateInfo info_{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO};
  VkCommandPool pool_ = VK_NULL_HANDLE;
  std::vector<std::pair<VkBuffer, VkDeviceMemory>> buffers_;
  kvx_status status_ = KVX_OK;
};

class OnVulkan : public testing::Test {
 protected:
  void SetUp() override {
    if (environment.isCuda()) GTEST_SKIP() << "it is about Vulkan";
  }
};

}  // namespace kvx::conformance
