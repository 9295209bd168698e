// The geometry: kvx.model or an imported model, then kvx.attention, then the flags.
#include "dsl/dialect/limits.h"
#include "dsl/resolve/resolve.h"

namespace kvx {
namespace {

using mlir::failed;
using mlir::failure;
using mlir::LogicalResult;

template <class Op>
void amend(Attention& attention, Op op) {
  attention.window = op.getSlidingWindow().value_or(attention.window);
  attention.softcap = asFloat(op.getSoftcap()).value_or(attention.softcap);
  if (op.getScale()) attention.scale = asFloat(op.getScale());
}

// What is not stated is 0.
Model statedModel(ModelOp op) {
  Model model{.layers = {Attention{}}};
  if (!op) return model;
  amend(model.layers.front(), op);
  model.layers.assign(op.getLayers().value_or(1), Attention(model.layers.front()));
  model.qHeads = op.getQHeads().value_or(0);
  model.kvHeads = op.getKvHeads().value_or(0);
  model.headDim = op.getHeadDim().value_or(0);
  model.valueDim = op.getValueDim();
  if (op.getDtype() == ModelType::BF16) model.dtype = FloatType::BF16;
  model.sinks = op.getSinks();
  return model;
}

class ModelResolver {
 public:
  ModelResolver(CacheOp cache, const Overrides& overrides)
      : cache_(cache),
        stated_(firstOp<ModelOp>(cache.getBody())),
        overrides_(overrides),
        model_(overrides.model ? *overrides.model : statedModel(stated_)) {}

  mlir::FailureOr<Model> run() {
    if (failed(resolveHeads()) || failed(resolveLayerCount()) || failed(applyRanges()) ||
        failed(applyAttentionFlags())) {
      return failure();
    }
    model_.dtype = overrides_.dtype.value_or(model_.dtype);
    if (model_.dtype == FloatType::F32) {
      return mlir::emitError(origin(overrides_.dtype, "--dtype"))
             << "expected f16 or bf16, not f32";
    }
    model_.sinks = overrides_.sinks.value_or(model_.sinks);
    return model_;
  }

 private:
  template <class T>
  mlir::Location origin(const std::optional<T>& flagValue, llvm::StringRef flag) {
    if (flagValue) return namedOrigin(cache_.getContext(), flag);
    if (overrides_.model) return namedOrigin(cache_.getContext(), model_.source);
    return stated_ ? stated_.getLoc() : cache_.getLoc();
  }

  LogicalResult take(int& field, std::optional<int> flagValue, llvm::StringRef flag,
                     const Bounds& bounds) {
    field = flagValue.value_or(field);
    return checkBounds(origin(flagValue, flag), bounds, field);
  }

  LogicalResult requireGeometry() {
    const bool hasHeads = model_.qHeads != 0 || overrides_.qHeads;
    const bool hasDim = model_.headDim != 0 || overrides_.headDim;
    if (overrides_.model || (hasHeads && hasDim)) return mlir::success();
    const char* missing = "--q-heads, --kv-heads and --head-dim";
    if (hasHeads || hasDim) missing = hasDim ? "--q-heads" : "--head-dim";
    return mlir::emitError(stated_ ? stated_.getLoc() : cache_.getLoc())
           << "the model's geometry is missing: give --model FILE, or " << missing
           << ", or q_heads and head_dim in a kvx.model";
  }

  LogicalResult resolveHeads() {
    if (failed(requireGeometry()) ||
        failed(take(model_.qHeads, overrides_.qHeads, "--q-heads", kQueryHeads))) {
      return failure();
    }
    if (model_.kvHeads == 0) model_.kvHeads = model_.qHeads;
    if (overrides_.valueDim) model_.valueDim = overrides_.valueDim;
    if (failed(take(model_.kvHeads, overrides_.kvHeads, "--kv-heads", kKvHeads)) ||
        failed(take(model_.headDim, overrides_.headDim, "--head-dim", kHeadDim)) ||
        failed(
            checkBounds(origin(overrides_.valueDim, "--value-dim"), kValueDim, model_.valueDim))) {
      return failure();
    }
    if (model_.valueDim == model_.headDim) model_.valueDim.reset();
    if (model_.qHeads % model_.kvHeads == 0) return mlir::success();
    return mlir::emitError(overrides_.kvHeads ? origin(overrides_.kvHeads, "--kv-heads")
                                              : origin(overrides_.qHeads, "--q-heads"))
           << "the number of query heads, " << model_.qHeads
           << ", must be a multiple of the number of KV heads, " << model_.kvHeads;
  }

  // More layers than the model has repeat its pattern.
  LogicalResult resolveLayerCount() {
    const std::vector<Attention> pattern = model_.layers;
    int count = static_cast<int>(pattern.size());
    if (failed(checkBounds(origin(std::optional<int>(), ""), kLayerCount, count)) ||
        failed(take(count, overrides_.layers, "--layers", kLayerCount))) {
      return failure();
    }
    model_.layers.resize(count);
    for (int i = 0; i < count; ++i) model_.layers[i] = pattern[i % pattern.size()];
    return mlir::success();
  }

  LogicalResult applyRanges() {
    // They describe the spec's own model, and are replaced along with it.
    if (overrides_.model && stated_) return mlir::success();
    for (LayersOp range : cache_.getBody().getOps<LayersOp>()) {
      const auto attention = firstOp<AttentionOp>(range.getBody());
      if (!attention) continue;
      const auto layers = selectedLayers(range, static_cast<int>(model_.layers.size()));
      if (failed(layers)) return failure();
      for (const int layer : *layers) amend(model_.layers[layer], attention);
    }
    return mlir::success();
  }

  LogicalResult applyAttentionFlags() {
    for (Attention& layer : model_.layers) {
      layer.softcap = overrides_.softcap.value_or(layer.softcap);
      if (overrides_.scale) layer.scale = overrides_.scale;
      if (failed(take(layer.window, overrides_.slidingWindow, "--sliding-window", kWindow)) ||
          failed(checkSoftcap(origin(overrides_.softcap, "--softcap"), layer.softcap)) ||
          failed(checkScale(origin(overrides_.scale, "--scale"), layer.scale))) {
        return failure();
      }
    }
    return mlir::success();
  }

  CacheOp cache_;
  ModelOp stated_;
  const Overrides& overrides_;
  Model model_;
};

}  // namespace

mlir::FailureOr<Model> resolveModel(CacheOp cache, const Overrides& overrides) {
  return ModelResolver(cache, overrides).run();
}

}  // namespace kvx
