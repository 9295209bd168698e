// The layers that a cache holds, grouped into classes.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "runtime/cache/layer_class.h"
#include "runtime/cache/retention.h"

namespace kvx::runtime {

struct Layer {
  std::uint32_t number = 0;      // in the model
  std::uint32_t inCache = 0;     // its index among the cache's layers
  std::uint32_t layerClass = 0;  // an index into Layers::classes
  std::uint32_t inClass = 0;
};

class Layers : public Resource {
 public:
  // Checks the options, and loads the kernels, which report faults at `faultWord`.
  Layers(const Library& library, Device& device, Heap& heap, const kvx_cache_options& options,
         Address faultWord);

  // Takes the model's layer number, and fails unless the cache holds that layer.
  [[nodiscard]] const Layer& at(std::uint32_t number) const;
  [[nodiscard]] std::span<const Layer> all() const { return layers_; }
  [[nodiscard]] const LayerClass& classOf(const Layer& layer) const {
    return classes[layer.layerClass];
  }
  [[nodiscard]] const Library& library() const { return library_; }
  // A layer whose window, in a sequence that once had `furthest` tokens, has left some that it
  // needs at `length`. Null if there is none.
  [[nodiscard]] const Layer* thatHasLost(std::uint32_t length, std::uint32_t furthest) const;
  [[nodiscard]] std::uint32_t maxDrop() const { return classes.front().layout().maxDrop; }
  // Null if nothing is evicted.
  [[nodiscard]] const CachePolicy* policy() const { return policy_ ? &*policy_ : nullptr; }
  [[nodiscard]] bool keepOneSet() const { return policy_ && policy_->abi.scope == KVX_ABI_ONE_SET; }

  std::deque<LayerClass> classes;

 private:
  void adoptPolicy();

  const Library& library_;
  std::vector<Layer> layers_;
  std::optional<CachePolicy> policy_;
};

}  // namespace kvx::runtime
