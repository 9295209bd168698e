#include "codegen/library/similar_shape.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "codegen/library/hashes.h"

namespace kvx {
namespace {

// A resolved spec no longer says whether its scales follow the model's type or name their own.
LayerSpec inOtherType(LayerSpec layer, bool scalesFollow) {
  const FloatType type = layer.dtype;
  layer.dtype = type == FloatType::F16 ? FloatType::BF16 : FloatType::F16;
  for (TensorSpec* tensor : {&layer.keys, &layer.values}) {
    if (!tensor->format || !scalesFollow) continue;
    for (auto* stored : {&tensor->format->scaleType, &tensor->format->offsetType}) {
      if (*stored == type) *stored = layer.dtype;
    }
  }
  return layer;
}

// The nearest first.
std::vector<LayerSpec> neighboursOf(const LayerSpec& layer) {
  constexpr int kSmallestTile = 4;
  const int ratio = layer.headRatio();
  const int tile = std::max<int>(kSmallestTile, std::bit_ceil<unsigned>(ratio));
  auto ratios =
      llvm::to_vector(llvm::seq_inclusive(tile == kSmallestTile ? 1 : tile / 2 + 1, tile));
  std::ranges::stable_sort(ratios, {}, [&](int other) { return std::abs(other - ratio); });

  LayerSpec plain = layer;
  plain.window = 0;
  plain.isChunked = false;
  plain.softcap = 0;
  plain.sinks = false;
  LayerSpec unpaged = plain;
  unpaged.paged = false;
  std::vector<LayerSpec> neighbours;
  for (LayerSpec neighbour : {layer, plain, unpaged}) {
    for (const int other : ratios) {
      neighbour.qHeads = other * neighbour.kvHeads;
      neighbours.insert(neighbours.end(),
                        {neighbour, inOtherType(neighbour, true), inOtherType(neighbour, false)});
    }
  }
  return neighbours;
}

}  // namespace

std::string similarShape(const LayerSpec& layer, const TuningDatabase& database,
                         llvm::ArrayRef<Target> targets) {
  using Kernels = std::set<std::pair<std::string_view, std::string_view>>;
  std::map<std::string, Kernels> tuned;
  for (const TuningEntry& entry : database.entries()) {
    if (std::ranges::find(targets, entry.target, &Target::name) == targets.end()) continue;
    tuned[entry.shape].emplace(entry.target, kernelOfSchedule(entry.schedule));
  }
  if (tuned.empty()) return {};
  const Kernels& own = tuned[hashShape(layer)];
  for (const LayerSpec& neighbour : neighboursOf(layer)) {
    std::string shape = hashShape(neighbour);
    if (!std::ranges::includes(own, tuned[shape])) return shape;
  }
  return {};
}

}  // namespace kvx
