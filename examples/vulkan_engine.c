// kvx inside a Vulkan engine, which brings the device, the buffer and the command buffer.
//
//   kvx-gen --preset kvx --q-heads 8 --kv-heads 2 --head-dim 64 --target vulkan -o out/small
//   kvx-example-vulkan out/small
#include <kvx/kvx_vulkan.h>
#include <stdio.h>
#include <stdlib.h>

enum { kPromptTokens = 200, kNewTokens = 4, kAlignment = 256 };

static void check(kvx_status status) {
  if (status != KVX_OK) {
    fprintf(stderr, "error: %s\n", kvx_last_error());
    exit(1);
  }
}

static void checkVulkan(VkResult result) {
  if (result < VK_SUCCESS) {
    fprintf(stderr, "error: VkResult %d\n", result);
    exit(1);
  }
}

typedef struct Engine {
  VkInstance instance;
  VkPhysicalDevice gpu;
  VkDevice device;
  VkQueue queue;
  VkCommandPool pool;
  VkCommandBuffer commands;
  VkBuffer buffer;  // holds every tensor
  VkDeviceMemory memory;
  char* mapped;
} Engine;

static uint32_t computeFamilyOf(VkPhysicalDevice gpu) {
  VkQueueFamilyProperties families[16];
  uint32_t count = 16, family = 0;
  vkGetPhysicalDeviceQueueFamilyProperties(gpu, &count, families);
  while (family + 1 < count && !(families[family].queueFlags & VK_QUEUE_COMPUTE_BIT)) ++family;
  return family;
}

// Makes the engine's device with what kvx needs, and gives it to kvx.
static kvx_device* createDevice(Engine* engine) {
  const VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                         .apiVersion = VK_API_VERSION_1_2};
  const VkInstanceCreateInfo instance = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                         .pApplicationInfo = &application};
  checkVulkan(vkCreateInstance(&instance, NULL, &engine->instance));
  uint32_t one = 1;
  checkVulkan(vkEnumeratePhysicalDevices(engine->instance, &one, &engine->gpu));

  const float priority = 1;
  const VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                         .queueFamilyIndex = computeFamilyOf(engine->gpu),
                                         .queueCount = 1,
                                         .pQueuePriorities = &priority};
  // The engine's own features and extensions would go here.
  VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                             .queueCreateInfoCount = 1,
                             .pQueueCreateInfos = &queue};
  kvx_vulkan_options options = {.struct_size = sizeof options,
                                .get_instance_proc_addr = vkGetInstanceProcAddr,
                                .instance = engine->instance,
                                .physical_device = engine->gpu,
                                .create_info = &info,
                                .queue_family = queue.queueFamilyIndex};
  kvx_vulkan_needs* needs = NULL;
  check(kvx_vulkan_needs_create(&options, &needs));
  printf("features: %s\n", kvx_vulkan_needs_features(needs));
  check(kvx_vulkan_needs_enable(needs, &info));
  checkVulkan(vkCreateDevice(engine->gpu, &info, NULL, &engine->device));
  options.device = engine->device;
  kvx_device* device = NULL;
  check(kvx_vulkan_device_open(&options, &device));
  kvx_vulkan_needs_release(needs);

  vkGetDeviceQueue(engine->device, queue.queueFamilyIndex, 0, &engine->queue);
  const VkCommandPoolCreateInfo pool = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                        .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                        .queueFamilyIndex = queue.queueFamilyIndex};
  checkVulkan(vkCreateCommandPool(engine->device, &pool, NULL, &engine->pool));
  const VkCommandBufferAllocateInfo commands = {
      .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
      .commandPool = engine->pool,
      .commandBufferCount = 1};
  checkVulkan(vkAllocateCommandBuffers(engine->device, &commands, &engine->commands));
  return device;
}

// In memory that the host can map, since the host stands in for the model.
static void createBuffer(Engine* engine, size_t bytes) {
  const VkBufferCreateInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                   .size = bytes,
                                   .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
  checkVulkan(vkCreateBuffer(engine->device, &info, NULL, &engine->buffer));
  VkMemoryRequirements needs;
  vkGetBufferMemoryRequirements(engine->device, engine->buffer, &needs);
  VkPhysicalDeviceMemoryProperties kinds;
  vkGetPhysicalDeviceMemoryProperties(engine->gpu, &kinds);
  const VkMemoryPropertyFlags wanted =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  uint32_t type = 0;
  while (!(needs.memoryTypeBits >> type & 1) ||
         (kinds.memoryTypes[type].propertyFlags & wanted) != wanted) {
    ++type;
  }
  const VkMemoryAllocateFlagsInfo flags = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                           .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo allocation = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags,
                                           needs.size, type};
  checkVulkan(vkAllocateMemory(engine->device, &allocation, NULL, &engine->memory));
  checkVulkan(vkBindBufferMemory(engine->device, engine->buffer, engine->memory, 0));
  checkVulkan(vkMapMemory(engine->device, engine->memory, 0, bytes, 0, (void**)&engine->mapped));
}

static void destroy(const Engine* engine) {
  vkDestroyBuffer(engine->device, engine->buffer, NULL);
  vkFreeMemory(engine->device, engine->memory, NULL);
  vkDestroyCommandPool(engine->device, engine->pool, NULL);
  vkDestroyDevice(engine->device, NULL);
  vkDestroyInstance(engine->instance, NULL);
}

static size_t bytesOf(const DLTensor* tensor) {
  return tensor->shape[0] * tensor->shape[1] * tensor->shape[2] * tensor->dtype.bits / 8;
}

// Random numbers of either sign, with magnitudes from 1/2 to 1.
static void randomize(const Engine* engine, const DLTensor* tensor) {
  const int exponent = tensor->dtype.code == kDLBfloat ? 0x3f00 : 0x3800;
  const int signAndFraction = tensor->dtype.code == kDLBfloat ? 0x807f : 0x83ff;
  uint16_t* numbers = (uint16_t*)(engine->mapped + tensor->byte_offset);
  for (size_t i = 0; i < bytesOf(tensor) / 2; ++i)
    numbers[i] = exponent | (rand() & signAndFraction);
}

// One pass of the model: a plan on the queue, and then all layers in one command buffer.
static void runLayers(const Engine* engine, kvx_cache* cache, const kvx_plan* plan, kvx_step step,
                      uint32_t layers) {
  check(kvx_cache_plan(cache, plan, NULL));
  const VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  checkVulkan(vkBeginCommandBuffer(engine->commands, &begin));
  for (step.layer = 0; step.layer < layers; ++step.layer) {
    // The layer's other dispatches would be recorded around this.
    check((plan->append_only ? kvx_cache_append : kvx_cache_step)(cache, &step, engine->commands));
  }
  // Whatever reads `out` needs a barrier, as after any dispatch.
  const VkMemoryBarrier written = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                   .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
                                   .dstAccessMask = VK_ACCESS_HOST_READ_BIT};
  vkCmdPipelineBarrier(engine->commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                       VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &written, 0, NULL, 0, NULL);
  checkVulkan(vkEndCommandBuffer(engine->commands));
  const VkSubmitInfo submit = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                               .commandBufferCount = 1,
                               .pCommandBuffers = &engine->commands};
  checkVulkan(vkQueueSubmit(engine->queue, 1, &submit, VK_NULL_HANDLE));
  checkVulkan(vkQueueWaitIdle(engine->queue));
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s DIR, a folder that kvx-gen wrote for Vulkan\n", argv[0]);
    return 2;
  }
  kvx_library* library = NULL;
  kvx_library_info model = {.struct_size = sizeof model};
  check(kvx_library_load(argv[1], NULL, &library));
  check(kvx_library_get_info(library, &model));

  Engine engine = {0};
  kvx_device* device = createDevice(&engine);
  kvx_device_info about = {.struct_size = sizeof about};
  check(kvx_device_get_info(device, &about));
  kvx_cache* cache = NULL;
  kvx_sequence* sequence = NULL;
  check(kvx_cache_create(library, device, NULL, &cache));
  check(kvx_sequence_create(cache, &sequence));

  // A step takes the first rows of tensors that have more.
  int64_t shapes[4][3] = {{kPromptTokens, model.q_heads, model.query_dim},
                          {kPromptTokens, model.kv_heads, model.key_dim},
                          {kPromptTokens, model.kv_heads, model.value_dim},
                          {1, model.q_heads, model.value_dim}};
  DLTensor tensors[4];
  size_t bytes = 0;
  for (int i = 0; i < 4; ++i) {
    tensors[i] = (DLTensor){.device = about.tensors,
                            .ndim = 3,
                            .dtype = i < 3 ? model.dtype : (DLDataType){kDLFloat, 32, 1},
                            .shape = shapes[i],
                            .byte_offset = bytes};
    bytes += (bytesOf(&tensors[i]) + kAlignment - 1) / kAlignment * kAlignment;
  }
  createBuffer(&engine, bytes);
  void* address = NULL;
  check(kvx_vulkan_buffer_register(device, engine.buffer, bytes, &address));
  for (int i = 0; i < 4; ++i) tensors[i].data = address;
  const kvx_step step = {.struct_size = sizeof step,
                         .q = &tensors[0],
                         .k = &tensors[1],
                         .v = &tensors[2],
                         .out = &tensors[3]};

  for (int pass = 0; pass <= kNewTokens; ++pass) {
    const uint32_t tokens = pass == 0 ? kPromptTokens : 1;
    const kvx_plan plan = {.struct_size = sizeof plan,
                           .count = 1,
                           .sequences = &sequence,
                           .tokens = &tokens,
                           .append_only = pass == 0};
    for (int i = 0; i < 3; ++i) randomize(&engine, &tensors[i]);
    runLayers(&engine, cache, &plan, step, model.layers);
    const float* out = (const float*)(engine.mapped + step.out->byte_offset);
    if (pass > 0) printf("token %d: out[0] = %+.5f\n", kPromptTokens + pass - 1, *out);
  }

  kvx_stats stats = {.struct_size = sizeof stats};
  check(kvx_cache_get_stats(cache, 0, &stats));
  printf("%s took %s (%s)\n", about.name, stats.target, stats.target_reason);

  kvx_cache_release(cache);
  check(kvx_vulkan_buffer_unregister(device, address));
  kvx_device_release(device);
  kvx_library_release(library);
  destroy(&engine);
  return 0;
}
