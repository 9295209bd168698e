// Linked into the runtime, which has a C++ library of its own. So this `new` serves all of the
// runtime and nothing else, and the runtime finds the drivers' functions through this `dlsym`.
#include "tests/soundness/faults.h"

#include <cuda.h>
#include <vulkan/vulkan_core.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <string_view>
#include <tuple>

namespace kvx::soundness {
namespace {

thread_local Faults faults;
std::atomic<std::int64_t> liveObjects = 0;

bool fails(bool& sideIsFull, std::size_t bytes) {
  if (faults.allowed == Faults::kNever || faults.fired()) return sideIsFull;
  faults.trail = faults.trail * 0x100000001b3 + bytes + 1;
  if (faults.allowed == 0) return sideIsFull = true;
  --faults.allowed;
  return false;
}

// Each stands in for a driver's `real` function. `Tag` keeps those of one signature apart.
template <typename Tag, typename Result, typename... Arguments>
void* maker(void* real, Result (* /*signature*/)(Arguments...), Result full, bool counts) {
  static Result (*function)(Arguments...) = nullptr;
  static const Result kFull = full;
  static const bool kCounts = counts;
  function = reinterpret_cast<decltype(function)>(real);
  return reinterpret_cast<void*>(+[](Arguments... arguments) {
    if (fails(faults.deviceIsFull, 0)) return kFull;
    const Result result = function(arguments...);
    if (kCounts && result == Result{}) ++liveObjects;
    return result;
  });
}

template <typename Tag, typename Result, typename... Arguments>
void* destroyer(void* real, Result (* /*signature*/)(Arguments...)) {
  static Result (*function)(Arguments...) = nullptr;
  function = reinterpret_cast<decltype(function)>(real);
  return reinterpret_cast<void*>(+[](Arguments... arguments) {
    // Vulkan's take the device first, and may be given a null handle.
    if (std::get<sizeof...(Arguments) == 1 ? 0 : 1>(std::tuple(arguments...))) --liveObjects;
    return function(arguments...);
  });
}

void* replace(std::string_view name, void* real);

template <typename Handle>
void* finder(void* real) {
  static PFN_vkVoidFunction (*function)(Handle, const char*) = nullptr;
  function = reinterpret_cast<decltype(function)>(real);
  return reinterpret_cast<void*>(+[](Handle handle, const char* name) {
    return reinterpret_cast<PFN_vkVoidFunction>(
        replace(name, reinterpret_cast<void*>(function(handle, name))));
  });
}

#define KVX_MAKER(make, full, counts) \
  if (name == #make) return maker<struct Tag##make>(real, decltype(&make){}, full, counts)
#define KVX_PAIR(make, destroy, full) \
  KVX_MAKER(make, full, true);        \
  if (name == #destroy) return destroyer<struct Tag##destroy>(real, decltype(&destroy){})

void* replace(std::string_view name, void* real) {
  if (!real) return nullptr;
  KVX_PAIR(cuMemAlloc_v2, cuMemFree_v2, CUDA_ERROR_OUT_OF_MEMORY);
  KVX_PAIR(cuMemHostAlloc, cuMemFreeHost, CUDA_ERROR_OUT_OF_MEMORY);
  KVX_PAIR(cuModuleLoadData, cuModuleUnload, CUDA_ERROR_OUT_OF_MEMORY);
  KVX_PAIR(cuEventCreate, cuEventDestroy_v2, CUDA_ERROR_OUT_OF_MEMORY);
  KVX_PAIR(vkAllocateMemory, vkFreeMemory, VK_ERROR_OUT_OF_DEVICE_MEMORY);
  KVX_PAIR(vkCreateBuffer, vkDestroyBuffer, VK_ERROR_OUT_OF_DEVICE_MEMORY);
  KVX_PAIR(vkCreateShaderModule, vkDestroyShaderModule, VK_ERROR_OUT_OF_DEVICE_MEMORY);
  KVX_PAIR(vkCreateComputePipelines, vkDestroyPipeline, VK_ERROR_OUT_OF_DEVICE_MEMORY);
  KVX_PAIR(vkCreateCommandPool, vkDestroyCommandPool, VK_ERROR_OUT_OF_DEVICE_MEMORY);
  KVX_MAKER(vkAllocateCommandBuffers, VK_ERROR_OUT_OF_DEVICE_MEMORY, false);  // freed with the pool
  if (name == "vkGetInstanceProcAddr") return finder<VkInstance>(real);
  if (name == "vkGetDeviceProcAddr") return finder<VkDevice>(real);
  return real;
}

}  // namespace

Faults* kvx_test_faults() { return &faults; }
std::int64_t kvx_test_live_objects() { return liveObjects; }

}  // namespace kvx::soundness

// NOLINTBEGIN(readability-identifier-naming): the linker's --wrap names them
extern "C" void* __real_dlsym(void* library, const char* name);
extern "C" void* __wrap_dlsym(void* library, const char* name) {
  return kvx::soundness::replace(name, __real_dlsym(library, name));
}
// NOLINTEND(readability-identifier-naming)

// The other forms call these.
void* operator new(std::size_t bytes) {
  using kvx::soundness::faults;
  void* data = kvx::soundness::fails(faults.hostIsFull, bytes) ? nullptr : std::malloc(bytes);
  return data ? data : throw std::bad_alloc();
}
void operator delete(void* data) noexcept { std::free(data); }
