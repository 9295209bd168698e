// The geometry: kvx.model or an imported model, then kvx.attention, then the flags.
#include "dsl/dialect/limits.h"
#include "dsl/resolve/resolve.h"

namespace kvx {
namespace {

using mlir::failed;
using mlir::failure;
using mlir::LogicalResult;

void setWindow(Attention& attention, std::optional<int> sliding, std::optional<int> chunk) {
  if (!sliding && !chunk) return;
  attention.window = chunk.value_or(sliding.value_or(0));
  attention.isChunked = chunk.value_or(0) > 0;
}

template <class Op>
void amend(Attention& attention, Op op) {
  attention.qHeads = op.getQHeads().value_or(attention.qHeads);
  attention.kvHeads = op.getKvHeads().value_or(attention.kvHeads);
  attention.headDim = op.getHeadDim().value_or(attention.headDim);
  if (op.getValueDim()) attention.valueDim = op.getValueDim();
  attention.sinks |= op.getSinks();
  setWindow(attention, op.getSlidingWindow(), op.getChunk());
  attention.softcap = asFloat(op.getSoftcap()).value_or(attention.softcap);
  if (op.getScale()) attention.scale = asFloat(op.getScale());
}

// What is not stated is 0.
Model statedModel(ModelOp op) {
  Attention attention;
  if (!op) return {.layers = {attention}};
  amend(attention, op);
  Model model{.dtype = op.getDtype() == ModelType::BF16 ? FloatType::BF16 : FloatType::F16,
              .isLatent = op.getLatent()};
  model.layers.assign(op.getLayers().value_or(1), attention);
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
    if (failed(resolveLayerCount()) || failed(applyRanges())) return failure();
    if (!model_.hasCache()) {
      return mlir::emitError(origin(overrides_.layers, "--layers")) << "no layer has a KV cache";
    }
    for (const auto [index, layer] : llvm::enumerate(model_.layers)) {
      if (layer && (failed(resolveHeads(*layer, headsStatedBy_[index])) ||
                    failed(applyAttentionFlags(*layer)))) {
        return failure();
      }
    }
    model_.isLatent = overrides_.latent.value_or(model_.isLatent);
    model_.dtype = overrides_.dtype.value_or(model_.dtype);
    if (model_.dtype == FloatType::F32) {
      return mlir::emitError(origin(overrides_.dtype, "--dtype"))
             << "expected f16 or bf16, not f32";
    }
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

  LogicalResult requireGeometry(const Attention& layer) {
    const bool hasHeads = layer.qHeads != 0 || overrides_.qHeads;
    const bool hasDim = layer.headDim != 0 || overrides_.headDim;
    if (overrides_.model || (hasHeads && hasDim)) return mlir::success();
    const char* missing = "--q-heads, --kv-heads and --head-dim";
    if (hasHeads || hasDim) missing = hasDim ? "--q-heads" : "--head-dim";
    return mlir::emitError(stated_ ? stated_.getLoc() : cache_.getLoc())
           << "the model's geometry is missing: give --model FILE, or " << missing
           << ", or q_heads and head_dim in a kvx.model";
  }

  LogicalResult resolveHeads(Attention& layer, AttentionOp statedBy) {
    if (failed(requireGeometry(layer)) ||
        failed(take(layer.qHeads, overrides_.qHeads, "--q-heads", kQueryHeads))) {
      return failure();
    }
    if (layer.kvHeads == 0) layer.kvHeads = layer.qHeads;
    if (overrides_.valueDim) layer.valueDim = overrides_.valueDim;
    if (failed(take(layer.kvHeads, overrides_.kvHeads, "--kv-heads", kKvHeads)) ||
        failed(take(layer.headDim, overrides_.headDim, "--head-dim", kHeadDim)) ||
        failed(
            checkBounds(origin(overrides_.valueDim, "--value-dim"), kValueDim, layer.valueDim))) {
      return failure();
    }
    if (layer.valueDim == layer.headDim) layer.valueDim.reset();
    if (layer.qHeads % layer.kvHeads == 0) return mlir::success();
    mlir::Location culprit = origin(overrides_.qHeads, "--q-heads");
    if (statedBy && !overrides_.qHeads) culprit = statedBy.getLoc();
    if (overrides_.kvHeads) culprit = origin(overrides_.kvHeads, "--kv-heads");
    return mlir::emitError(culprit)
           << "the number of query heads, " << layer.qHeads
           << ", must be a multiple of the number of KV heads, " << layer.kvHeads;
  }

  // More layers than the model has repeat its pattern.
  LogicalResult resolveLayerCount() {
    const auto pattern = model_.layers;
    int count = static_cast<int>(pattern.size());
    if (failed(checkBounds(origin(std::optional<int>(), ""), kLayerCount, count)) ||
        failed(take(count, overrides_.layers, "--layers", kLayerCount))) {
      return failure();
    }
    model_.layers.resize(count);
    headsStatedBy_.resize(count);
    for (int i = 0; i < count; ++i) model_.layers[i] = pattern[i % pattern.size()];
    return mlir::success();
  }

  LogicalResult applyRanges() {
    // They describe the spec's own model, and are replaced along with it.
    if (overrides_.model && stated_) return mlir::success();
    for (LayersOp range : cache_.getBody().getOps<LayersOp>()) {
      auto attention = firstOp<AttentionOp>(range.getBody());
      if (!attention) continue;
      const auto layers = cachedLayersOf(range, model_);
      if (failed(layers)) return failure();
      for (const int index : *layers) {
        std::optional<Attention>& layer = model_.layers[index];
        amend(layer.value(), attention);
        if (attention.getNone()) layer.reset();
        if (attention.getQHeads() || attention.getKvHeads()) headsStatedBy_[index] = attention;
      }
    }
    return mlir::success();
  }

  LogicalResult applyAttentionFlags(Attention& layer) {
    layer.sinks = overrides_.sinks.value_or(layer.sinks);
    layer.softcap = overrides_.softcap.value_or(layer.softcap);
    if (overrides_.scale) layer.scale = overrides_.scale;
    setWindow(layer, overrides_.slidingWindow, overrides_.attentionChunk);
    const mlir::Location ofWindow = overrides_.attentionChunk
                                        ? origin(overrides_.attentionChunk, "--attention-chunk")
                                        : origin(overrides_.slidingWindow, "--sliding-window");
    const bool isChunk = layer.isChunked || overrides_.attentionChunk;
    return failure(failed(checkBounds(ofWindow, isChunk ? kChunk : kWindow, layer.window)) ||
                   failed(checkSoftcap(origin(overrides_.softcap, "--softcap"), layer.softcap)) ||
                   failed(checkScale(origin(overrides_.scale, "--scale"), layer.scale)));
  }

  CacheOp cache_;
  ModelOp stated_;
  const Overrides& overrides_;
  Model model_;
  std::vector<AttentionOp> headsStatedBy_;  // for each layer, unless it has the model's heads
};

}  // namespace

mlir::FailureOr<Model> resolveModel(CacheOp cache, const Overrides& overrides) {
  return ModelResolver(cache, overrides).run();
}

}  // namespace kvx
