// The layouts: the cache's own, then each kvx.layers in turn, then the flags.
#include <llvm/ADT/StringExtras.h>
#include <mlir/Parser/Parser.h>

#include "dsl/dialect/limits.h"
#include "dsl/resolve/resolve.h"
#include "dsl/shipped.h"

namespace kvx {
namespace {

using mlir::failed;
using mlir::failure;
using mlir::Location;
using mlir::LogicalResult;
using mlir::success;

// The spec's own format of this name, or else the shipped one, which is added to the spec.
mlir::FailureOr<FormatOp> findFormat(mlir::Operation* user, llvm::StringRef name) {
  auto spec = user->getParentOfType<mlir::ModuleOp>();
  if (auto format = spec.lookupSymbol<FormatOp>(name)) return format;
  if (const ShippedFile* file = findShipped(shippedFormats(), name)) {
    if (failed(mlir::parseSourceString(file->text, spec.getBody(), user->getContext(),
                                       file->name.str() + ".mlir"))) {
      return failure();
    }
    return llvm::cast<FormatOp>(spec.getBody()->back());
  }
  llvm::SmallVector<llvm::StringRef> known;
  for (FormatOp format : spec.getOps<FormatOp>()) known.push_back(format.getSymName());
  for (const ShippedFile& file : shippedFormats()) {
    if (!llvm::is_contained(known, file.name)) known.push_back(file.name);
  }
  return mlir::emitError(user->getLoc())
         << "there is no format @" << name << "; the formats are @" << llvm::join(known, ", @");
}

LogicalResult checkWidth(Location origin, Layout layout) {
  const auto [least, most] = layout.format.getWidths();
  if (layout.bits >= least && layout.bits <= most) return success();
  auto error = mlir::emitError(origin) << "@" << layout.format.getSymName() << " takes " << least;
  if (most != least) error << " to " << most;
  return error << " bits, not " << layout.bits;
}

LogicalResult checkBlock(Location origin, const Layout& layout) {
  if (layout.residual != ResidualKind::Block || layout.residualTokens % layout.groupTokens == 0) {
    return success();
  }
  return mlir::emitError(origin) << "a block's residual length, " << layout.residualTokens
                                 << ", must be a multiple of its group size, " << layout.groupTokens
                                 << " tokens";
}

LogicalResult checkMean(Location origin, const Layout& layout, int dim, bool isLatent) {
  const int tokens = meanTokensOf(layout, dim, isLatent);
  if (tokens == 0 || layout.residual != ResidualKind::Block ||
      layout.residualTokens % tokens == 0) {
    return success();
  }
  return mlir::emitError(origin) << "a block's residual length, " << layout.residualTokens
                                 << ", must be a multiple of its mean's " << tokens << " tokens";
}

void setResidual(Layout& layout, ResidualKind kind, int tokens) {
  layout.residual = tokens == 0 ? ResidualKind::None : kind;
  layout.residualTokens = tokens;
}

// A layout of the op's format, with all that the op may leave unsaid.
template <class Op>
mlir::FailureOr<Layout> freshLayout(Op op, llvm::StringRef formatName) {
  mlir::FailureOr<FormatOp> format = findFormat(op, formatName);
  if (failed(format)) return failure();
  const auto [least, most] = format->getWidths();
  if (!op.getBits() && least != most && !format->getTables()) {
    return mlir::emitError(op.getLoc())
           << "@" << formatName << " needs 'bits', from " << least << " to " << most;
  }
  if (!op.getGroup() && format->getParameters()) {
    return mlir::emitError(op.getLoc())
           << "@" << formatName << " needs a 'group', such as 1x32, 32x1, 1xD or 32xD";
  }
  return Layout{.format = *format, .bits = least};
}

template <class Op>
LogicalResult apply(Op op, Layout& layout) {
  if (!op) return success();
  if (op.getNone()) {
    layout = {};
    return success();
  }
  if (const auto name = op.getFormat()) {
    const mlir::FailureOr<Layout> fresh = freshLayout(op, *name);
    if (failed(fresh)) return failure();
    layout = *fresh;
  }
  if (!layout.format) {
    return mlir::emitError(op.getLoc())
           << "these layers are not quantized, so this needs a @format";
  }
  layout.bits = op.getBits().value_or(layout.bits);
  if (const auto group = op.getGroup()) {
    if (!layout.format.getParameters()) {
      return mlir::emitError(op.getLoc())
             << "@" << layout.format.getSymName() << " has no kvx.parameters, so it takes no group";
    }
    layout.groupTokens = (*group)[0];
    layout.groupChannels = (*group)[1];
  }
  if (const auto kind = op.getResidual()) {
    setResidual(layout, *kind, op.getResidualTokens().value_or(0));
  }
  if (const auto rotation = op.getRotation()) layout.rotation = rotation->vec();
  layout.mean = op.getMean().value_or(layout.mean);
  if (layout.mean != 0 && (!layout.format.getParameters() || layout.groupTokens > 1)) {
    return mlir::emitError(op.getLoc()) << "a mean needs a group within one token, such as 1xD";
  }
  return failure(failed(checkWidth(op.getLoc(), layout)) ||
                 failed(checkBlock(op.getLoc(), layout)));
}

LogicalResult applySection(mlir::Region& body, KeysAndValues& layouts) {
  return failure(failed(apply(firstOp<KeysOp>(body), layouts[0])) ||
                 failed(apply(firstOp<ValuesOp>(body), layouts[1])));
}

// A flag changes every layout that it can, and is refused if that is none.
class FlagApplier {
 public:
  FlagApplier(CacheOp cache, const Model& model, std::vector<KeysAndValues>& layers)
      : cache_(cache) {
    for (auto [geometry, layer] : llvm::zip_equal(model.layers, layers)) {
      if (!geometry) continue;
      if (layer[0].format) {
        keys_.push_back(&layer[0]);
        keyDims_.push_back(geometry->headDim);
      }
      if (layer[1].format) values_.push_back(&layer[1]);
    }
  }

  LogicalResult run(const Overrides& flags) {
    const auto both = llvm::to_vector(llvm::concat<Layout* const>(keys_, values_));
    if ((flags.groupSize && failed(setGroupSize(both, *flags.groupSize))) ||
        (flags.residualLength && failed(setResidualLength(both, *flags.residualLength)))) {
      return failure();
    }
    if (flags.residualKind && failed(setResidualKind(both, *flags.residualKind))) return failure();
    if (flags.exactFirst.value_or(0) > 0 && both.empty()) {
      return refuseIdle("--exact-first", "quantized tensors");
    }
    if (flags.rotate && failed(setRotation(*flags.rotate))) return failure();
    const Location blockOrigin = origin(flags.residualLength ? "--residual-length"
                                        : flags.residualKind ? "--residual"
                                                             : "--group-size");
    for (const Layout* layout : both) {
      if (failed(checkBlock(blockOrigin, *layout))) return failure();
    }

    Layouts rest;
    if (!flags.keyBits) rest.append(keys_);
    if (!flags.valueBits) rest.append(values_);
    const bool bitsMatter = flags.bits && !(flags.keyBits && flags.valueBits);
    return failure(
        (flags.keyBits && failed(setBits(keys_, *flags.keyBits, "--k-bits", "keys"))) ||
        (flags.valueBits && failed(setBits(values_, *flags.valueBits, "--v-bits", "values"))) ||
        (bitsMatter && failed(setBits(rest, *flags.bits, "--bits", "tensors"))));
  }

 private:
  using Layouts = llvm::SmallVector<Layout*>;

  Location origin(llvm::StringRef flag) { return namedOrigin(cache_.getContext(), flag); }

  LogicalResult refuseIdle(llvm::StringRef flag, const llvm::Twine& lack) {
    return mlir::emitError(origin(flag))
           << "would change nothing, since @" << cache_.getName() << " has no " << lack;
  }

  LogicalResult setGroupSize(const Layouts& layouts, int size) {
    const auto grouped = llvm::filter_to_vector(
        layouts, [](Layout* layout) { return static_cast<bool>(layout->format.getParameters()); });
    if (grouped.empty()) return refuseIdle("--group-size", "groups");
    for (Layout* layout : grouped) {
      const bool alongTokens = layout->groupTokens > 1;
      (alongTokens ? layout->groupTokens : layout->groupChannels) = size;
      if (failed(checkBounds(origin("--group-size"), alongTokens ? kGroupTokens : kGroupChannels,
                             size))) {
        return failure();
      }
    }
    return success();
  }

  LogicalResult setResidualLength(const Layouts& layouts, int tokens) {
    if (layouts.empty()) return refuseIdle("--residual-length", "quantized tensors");
    for (Layout* layout : layouts) {
      const bool block = layout->residual == ResidualKind::Block;
      setResidual(*layout, block ? ResidualKind::Block : ResidualKind::Sliding, tokens);
    }
    return checkBounds(origin("--residual-length"), kResidualTokens, tokens);
  }

  LogicalResult setResidualKind(const Layouts& layouts, Residual::Kind kind) {
    if (llvm::none_of(layouts, [](const Layout* layout) { return layout->residualTokens > 0; })) {
      return refuseIdle("--residual", "residual buffer");
    }
    for (Layout* layout : layouts) {
      setResidual(*layout,
                  kind == Residual::Kind::Block ? ResidualKind::Block : ResidualKind::Sliding,
                  layout->residualTokens);
    }
    return success();
  }

  // As llama.cpp rotates.
  LogicalResult setRotation(bool rotates) {
    bool changes = false;
    const auto set = [&](Layout* layout, int size) {
      if (rotates != layout->rotation.empty()) return;
      layout->rotation = rotates && size > 1 ? std::vector{size, 1, 0} : std::vector<int>();
      changes = true;
    };
    for (const auto [layout, dim] : llvm::zip_equal(keys_, keyDims_)) set(layout, dim & -dim);
    for (Layout* layout : values_) set(layout, 64);
    return changes || !rotates ? success()
                               : refuseIdle("--rotate", "quantized tensor without a rotation");
  }

  LogicalResult setBits(const Layouts& layouts, int bits, llvm::StringRef flag,
                        llvm::StringRef tensors) {
    if (bits == Layout{}.bits) {
      for (Layout* layout : layouts) *layout = {};
      return success();
    }
    if (layouts.empty()) return refuseIdle(flag, "quantized " + tensors);
    for (Layout* layout : layouts) {
      layout->bits = bits;
      if (failed(checkWidth(origin(flag), *layout))) return failure();
    }
    return success();
  }

  CacheOp cache_;
  Layouts keys_, values_;  // the quantized ones
  llvm::SmallVector<int> keyDims_;
};

}  // namespace

mlir::FailureOr<std::vector<KeysAndValues>> resolveLayouts(CacheOp cache, const Model& model,
                                                           const Overrides& overrides) {
  KeysAndValues usual;
  if (failed(applySection(cache.getBody(), usual))) return failure();
  std::vector<KeysAndValues> layouts;
  layouts.reserve(model.layers.size());
  for (const auto& layer : model.layers) layouts.push_back(layer ? usual : KeysAndValues());
  for (LayersOp range : cache.getBody().getOps<LayersOp>()) {
    if (!firstOp<KeysOp>(range.getBody()) && !firstOp<ValuesOp>(range.getBody())) continue;
    const auto layers = cachedLayersOf(range, model);
    if (failed(layers)) return failure();
    for (const int layer : *layers) {
      if (failed(applySection(range.getBody(), layouts[layer]))) return failure();
    }
  }
  if (failed(FlagApplier(cache, model, layouts).run(overrides))) return failure();
  const Location origin = overrides.residualLength
                              ? namedOrigin(cache.getContext(), "--residual-length")
                              : cache.getLoc();
  for (const auto& [layer, layout] : llvm::zip_equal(model.layers, layouts)) {
    if (layer && (failed(checkMean(origin, layout[0], layer->headDim, model.isLatent)) ||
                  failed(checkMean(origin, layout[1], layer->valueChannels(), model.isLatent)))) {
      return failure();
    }
  }
  return layouts;
}

}  // namespace kvx
