#include "dsl/resolve/resolve.h"

#include <llvm/ADT/StringSet.h>

#include "dsl/dialect/limits.h"

namespace kvx {
namespace {

mlir::FailureOr<CacheOp> findCache(mlir::ModuleOp spec) {
  CacheOp cache;
  llvm::StringSet<> policies;
  for (mlir::Operation& op : *spec.getBody()) {
    if (auto policy = llvm::dyn_cast<PolicyOp>(op);
        policy && !policies.insert(policy.getName()).second) {
      return mlir::emitError(op.getLoc()) << "there is already a policy @" << policy.getName();
    }
    if (llvm::isa<VersionOp, FormatOp, PolicyOp>(op)) continue;
    if (!llvm::isa<CacheOp>(op)) {
      return mlir::emitError(op.getLoc())
             << "expected kvx.version, kvx.format, kvx.policy or kvx.cache, not "
             << op.getName().getStringRef();
    }
    if (cache) return mlir::emitError(op.getLoc()) << "a spec has only one kvx.cache";
    cache = llvm::cast<CacheOp>(op);
  }
  if (!cache) return mlir::emitError(spec.getLoc()) << "a spec needs a kvx.cache";
  return cache;
}

}  // namespace

mlir::FailureOr<Design> resolve(mlir::ModuleOp spec, const Overrides& overrides) {
  mlir::FailureOr<CacheOp> cache = findCache(spec);
  if (mlir::failed(cache)) return mlir::failure();
  mlir::FailureOr<Model> model = resolveModel(*cache, overrides);
  if (mlir::failed(model)) return mlir::failure();
  const auto layerCount = static_cast<int>(model->layers.size());
  if (overrides.uncompressed) {
    return Design{cache->getName().str(), *std::move(model),
                  std::vector<KeysAndValues>(layerCount)};
  }
  auto layouts = resolveLayouts(*cache, *model, overrides);
  if (mlir::failed(layouts)) return mlir::failure();
  auto eviction = resolveEviction(*cache, overrides.eviction);
  if (mlir::failed(eviction)) return mlir::failure();
  if (model->isLatent && eviction->policy && eviction->rules.readsAttention()) {
    return mlir::emitError(cache->getLoc())
           << "the policy " << eviction->rules.policy << " reads attention, which kvx cannot "
           << "score over a latent; use a policy that does not, such as streaming, or none";
  }
  if (mlir::failed(checkBounds(namedOrigin(spec.getContext(), "--exact-first"), kExactFirst,
                               overrides.exactFirst))) {
    return mlir::failure();
  }
  ExactOp exact = firstOp<ExactOp>(cache->getBody());
  return Design{cache->getName().str(), *std::move(model), *std::move(layouts),
                *std::move(eviction), overrides.exactFirst.value_or(exact ? exact.getFirst() : 0)};
}

mlir::FailureOr<std::vector<int>> cachedLayersOf(LayersOp range, const Model& model) {
  const auto layerCount = static_cast<int>(model.layers.size());
  const auto fromStart = [&](int index) { return index < 0 ? index + layerCount : index; };
  for (const int end : {range.getFirst(), range.getLast()}) {
    if (end < -layerCount || end >= layerCount) {
      return mlir::emitError(range.getLoc())
             << "there is no layer " << end << ": the model's layers are 0 to " << layerCount - 1;
    }
  }
  const int first = fromStart(range.getFirst());
  const int last = fromStart(range.getLast());
  if (first > last) {
    return mlir::emitError(range.getLoc())
           << "the first layer, " << first << ", comes after the last, " << last;
  }
  std::vector<int> layers;
  for (int layer = first; layer <= last; layer += range.getStep()) {
    if (model.layers[layer]) layers.push_back(layer);
  }
  if (!layers.empty()) return layers;
  return mlir::emitError(range.getLoc()) << "layer " << first << " has no KV cache"
                                         << (first < last ? ", nor has any other of these" : "")
                                         << "; layers have the model's own numbers";
}

mlir::Location namedOrigin(mlir::MLIRContext* context, llvm::StringRef flagOrFile) {
  return mlir::NameLoc::get(mlir::StringAttr::get(context, flagOrFile));
}

}  // namespace kvx
