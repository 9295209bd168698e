#include "runtime/cache/layers.h"

#include <algorithm>
#include <bit>
#include <map>

#include "runtime/error.h"
#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

constexpr std::uint32_t kLargestMaxDrop = 1 << 16;
constexpr std::uint32_t kMaxKvHeads = 1 << 10;
constexpr std::uint32_t kMaxBlocks = (1 << 16) - 1;

void checkOptions(const kvx_cache_options& options, const kvx_abi_library& abi) {
  require(options.first_layer < abi.layer_count &&
              options.layer_count <= abi.layer_count - options.first_layer,
          "first_layer ", options.first_layer, " and layer_count ", options.layer_count,
          " do not fit the library's ", abi.layer_count, " layers");
  const auto atMost = [](const char* name, std::uint32_t value, std::uint32_t limit) {
    require(value <= limit, name, " is ", value, ", but can be at most ", limit);
  };
  atMost("kv_heads", options.kv_heads, kMaxKvHeads);
  atMost("blocks", options.blocks, kMaxBlocks);
  atMost("splits", options.splits, KVX_ABI_MOST_PIECES);
  if (options.max_drop != KVX_NO_DROP) atMost("max_drop", options.max_drop, kLargestMaxDrop);
  for (const kvx_abi_layer_class& each : std::span(abi.classes, abi.class_count)) {
    require(options.kv_heads == 0 || each.kv_heads == abi.classes[0].kv_heads,
            "kv_heads is given, but the library's layers differ in their number of KV heads");
  }
}

std::uint32_t maxDropOf(const kvx_cache_options& options) {
  if (options.max_drop == KVX_NO_DROP) return 0;
  return options.max_drop ? options.max_drop : kDefaultMaxDrop;
}

// A head's records, tables and ledgers are each one allocation for all the layers of a class. Where
// that could pass the device's largest allocation, the layers are held as several classes.
std::uint64_t layersInOneAllocation(const ClassLayout& layout, const DeviceProperties& device) {
  constexpr std::uint64_t kLongContext = 1 << 21;
  const std::uint64_t table =
      std::bit_ceil(kLongContext / layout.abi.page_tokens) * sizeof(Address);
  const std::uint64_t ledger =
      layout.policy ? kLongContext * layout.policy->ledger_words * sizeof(std::uint32_t) : 0;
  const std::uint64_t bytes = std::max({std::uint64_t{layout.recordBytes()}, table, ledger});
  return std::max<std::uint64_t>(std::bit_floor(device.maxAllocationBytes) / bytes, 1);
}

}  // namespace

Layers::Layers(const Library& library, Device& device, Heap& heap, const kvx_cache_options& options,
               Address faultWord)
    : library_(library) {
  const kvx_abi_library& abi = library.abi();
  checkOptions(options, abi);
  const std::uint32_t end =
      options.layer_count ? options.first_layer + options.layer_count : abi.layer_count;
  for (std::uint32_t number = options.first_layer; number < end; ++number) {
    if (abi.class_of_layer[number] == KVX_ABI_NO_CLASS) continue;
    layers_.push_back({number, static_cast<std::uint32_t>(layers_.size())});
  }
  require(!layers_.empty(), "none of layers ", options.first_layer, " to ", end - 1,
          " has a KV cache");

  std::map<std::string_view, LayerClass::Kernels> kernelsOfShape;
  for (std::uint32_t index = 0; index < abi.class_count; ++index) {
    ClassLayout layout{.abi = abi.classes[index],
                       .kvHeads = options.kv_heads ? options.kv_heads : abi.classes[index].kv_heads,
                       .maxDrop = maxDropOf(options),
                       .policy = abi.policy};
    const auto finishClass = [&] {
      if (layout.layers == 0) return;
      const auto kernels =
          kernelsOfShape.try_emplace(layout.abi.shape, library, device, index, options).first;
      classes.emplace_back(library, device.driver(), heap, kernels->second, layout, options.splits,
                           faultWord);
      layout.layers = 0;
    };
    const std::uint64_t mostLayers = layersInOneAllocation(layout, device.driver().properties());
    for (Layer& layer : layers_) {
      if (abi.class_of_layer[layer.number] != index) continue;
      if (layout.layers == mostLayers) finishClass();
      layer.layerClass = classes.size();
      layer.inClass = layout.layers++;
    }
    finishClass();
  }
  if (abi.policy) adoptPolicy();
}

void Layers::adoptPolicy() {
  policy_.emplace(*library_.abi().policy, library_.cachedLayersBefore(layers_.front().number),
                  library_.cachedLayersBefore(library_.abi().layer_count));
  for (const LayerClass& layerClass : classes) policy_->classes.push_back({&layerClass.layout()});
  for (const Layer& layer : layers_) {
    policy_->classes[layer.layerClass].layers.push_back(layer.inCache);
    policy_->layouts.push_back(&classOf(layer).layout());
  }
}

const Layer* Layers::thatHasLost(std::uint32_t length, std::uint32_t furthest) const {
  for (const Layer& layer : layers_) {
    const ClassLayout& layout = classOf(layer).layout();
    if (layout.beforeWindow(length) < layout.beforeWindow(excess(furthest, maxDrop())))
      return &layer;
  }
  return nullptr;
}

const Layer& Layers::at(std::uint32_t number) const {
  require(number >= layers_.front().number && number <= layers_.back().number, "layer ", number,
          " is not in the cache, which has layers ", layers_.front().number, " to ",
          layers_.back().number);
  const Layer& layer = *std::ranges::lower_bound(layers_, number, {}, &Layer::number);
  require(layer.number == number, "layer ", number, " has no KV cache");
  return layer;
}

}  // namespace kvx::runtime
