#include "dsl/resolve/design.h"

#include <llvm/ADT/SetVector.h>
#include <mlir/IR/IRMapping.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "dsl/dialect/limits.h"

namespace kvx {
namespace {

struct Layer {
  KeysAndValues layouts;
  Attention attention;

  bool operator==(const Layer&) const = default;
};

struct LayerClass {
  Layer layer;
  std::vector<int> members;
};

// Of the layers with a cache, in the order of their first members.
std::vector<LayerClass> classify(const Design& design) {
  std::vector<LayerClass> classes;
  for (int index = 0; index < std::ssize(design.layouts); ++index) {
    const std::optional<Attention>& attention = design.model.layers[index];
    if (!attention) continue;
    const Layer layer{design.layouts[index], *attention};
    auto found = std::ranges::find(classes, layer, &LayerClass::layer);
    if (found == classes.end()) found = classes.insert(found, {layer, {}});
    found->members.push_back(index);
  }
  return classes;
}

FloatType storedAs(StoredType type, FloatType modelType) {
  switch (type) {
    case StoredType::F16: return FloatType::F16;
    case StoredType::BF16: return FloatType::BF16;
    case StoredType::F32: return FloatType::F32;
    case StoredType::E4M3: return FloatType::E4M3;
    case StoredType::E8M0: return FloatType::E8M0;
    case StoredType::Model: return modelType;
  }
  llvm_unreachable("unknown stored type");
}

Levels levelsOf(LevelKind kind) {
  switch (kind) {
    case LevelKind::Uniform: return Levels::Uniform;
    case LevelKind::Centered: return Levels::Centered;
    case LevelKind::E4M3: return Levels::E4M3;
    case LevelKind::E5M2: return Levels::E5M2;
    case LevelKind::Symmetric: return Levels::Symmetric;
    case LevelKind::E2M1: return Levels::E2M1;
    case LevelKind::Table: return Levels::Table;
  }
  llvm_unreachable("unknown levels");
}

Format makeFormat(FormatOp op, int bits, FloatType modelType) {
  Format format{.name = op.getSymName().str(), .levels = levelsOf(op.getLevels())};
  format.table = op.getTable(bits).vec();
  format.tiesUp = op.getTiesUp();
  if (RefitOp refit = op.getRefit()) format.refit = &refit.getBody();
  if (ParametersOp parameters = op.getParameters()) {
    format.parameters = &parameters.getBody();
    format.scaleType = storedAs(parameters.getScaleType(), modelType);
    if (const auto offset = parameters.getOffsetType()) {
      format.offsetType = storedAs(*offset, modelType);
    }
  }
  format.encode = &op.getEncode().getBody();
  return format;
}

TensorSpec makeTensor(const Layout& layout, int dim, const Model& model) {
  TensorSpec tensor{.dim = dim, .bits = layout.bits, .groupTokens = layout.groupTokens};
  if (layout.format) tensor.format = makeFormat(layout.format, layout.bits, model.dtype);
  tensor.groupChannels =
      layout.groupChannels == kWholeHead ? dim : std::min(layout.groupChannels, dim);
  tensor.residual.tokens = layout.residualTokens;
  if (layout.residual == ResidualKind::Block) tensor.residual.kind = Residual::Kind::Block;
  if (!layout.rotation.empty()) {
    const int size = layout.rotation[0] == kWholeHead ? dim : layout.rotation[0];
    if (size * layout.rotation[1] <= dim) {
      tensor.rotation = Rotation{size, layout.rotation[1], layout.rotation[2] != 0};
    }
  }
  tensor.meanTokens = meanTokensOf(layout, dim, model.isLatent);
  return tensor;
}

class ModuleWriter {
 public:
  explicit ModuleWriter(mlir::ModuleOp module)
      : builder_(mlir::OpBuilder::atBlockEnd(module.getBody())), location_(module.getLoc()) {}

  void write(const Design& design) {
    const std::vector<LayerClass> classes = classify(design);
    builder_.create<VersionOp>(location_, kSpecVersion);
    writeFormats(classes);
    if (design.eviction.policy) writePolicy(design.eviction.policy);
    enter(builder_.create<CacheOp>(location_, design.name));

    // The commonest kind of layer is the rule, and the others are exceptions to it.
    Layer usual =
        std::ranges::max(classes, {}, [](auto& kind) { return kind.members.size(); }).layer;
    if (!llvm::all_of(classes, [](auto& kind) { return kind.layer.attention.scale.has_value(); })) {
      usual.attention.scale.reset();
    }
    usual.attention.sinks =
        llvm::all_of(classes, [](auto& kind) { return kind.layer.attention.sinks; });
    writeModel(design.model, usual.attention);
    writeLayout<KeysOp>(usual.layouts[0]);
    writeLayout<ValuesOp>(usual.layouts[1]);
    if (design.exactFirst > 0) builder_.create<ExactOp>(location_, design.exactFirst);
    writeLayersWithoutCache(design.model);
    for (const LayerClass& kind : classes) {
      if (kind.layer != usual) writeExceptions(kind, usual);
    }
    if (design.eviction.policy) writeEviction(design.eviction);
  }

 private:
  void enter(mlir::Operation* section) {
    builder_.setInsertionPointToEnd(&section->getRegion(0).emplaceBlock());
  }

  template <class Op>
  Op createBare() {
    return builder_.create<Op>(location_, mlir::TypeRange(), mlir::ValueRange());
  }

  void writeFormats(llvm::ArrayRef<LayerClass> classes) {
    llvm::SetVector<mlir::Operation*> formats;
    for (const LayerClass& kind : classes) {
      for (const Layout& layout : kind.layer.layouts) {
        if (layout.format) formats.insert(layout.format);
      }
    }
    for (mlir::Operation* format : formats) builder_.clone(*format);
  }

  // Without its defaults: kvx.evict has them all.
  void writePolicy(PolicyOp policy) {
    auto bare = createBare<PolicyOp>();
    bare.setName(policy.getName());
    mlir::IRMapping mapping;
    policy.getBody().cloneInto(&bare.getBody(), mapping);
  }

  void writeEviction(const EvictionDesign& design) {
    const Eviction& rules = design.rules;
    const Budget& budget = design.budget;
    const auto amount = [&](double ratio, int tokens) -> mlir::Attribute {
      if (tokens >= 0) return builder_.getSI32IntegerAttr(tokens);
      return builder_.getF64FloatAttr(ratio);
    };
    const auto unless = [](int usual, int count) {
      return count == usual ? std::nullopt : std::optional(count);
    };
    auto op = createBare<EvictOp>();
    op.setPolicy(rules.policy);
    op.setHeavyAttr(amount(budget.heavyRatio, budget.heavyTokens));
    op.setRecentAttr(design.recentIsObserved ? builder_.getUnitAttr()
                                             : amount(budget.recentRatio, budget.recentTokens));
    op.setPinFirst(unless(0, budget.pinFirst));
    op.setSlack(unless(0, budget.slack));
    op.setMinLength(unless(0, budget.minLength));
    if (rules.hasThreshold) op.setThresholdAttr(builder_.getF32FloatAttr(budget.threshold));
    op.setPyramid(unless(0, budget.pyramid));
    op.setAt(static_cast<WhenKind>(rules.when));
    op.setScope(static_cast<ScopeKind>(rules.scope));
    if (budget.sureShare != 0) op.setSureAttr(builder_.getF64FloatAttr(budget.sureShare));
    op.setWindow(unless(0, rules.observedQueries));
    op.setEvery(unless(1, rules.every));
    if (rules.decay != 1) op.setDecayAttr(builder_.getF32FloatAttr(rules.decay));
    if (rules.pooling != Eviction::Pooling::None) {
      op.setPool(static_cast<PoolingKind>(rules.pooling));
      op.setPoolSize(rules.poolSize);
    }
    op.setSimulate(rules.simulates);
  }

  void writeModel(const Model& model, const Attention& attention) {
    auto op = createBare<ModelOp>();
    op.setLayers(static_cast<int>(model.layers.size()));
    op.setDtype(model.dtype == FloatType::BF16 ? ModelType::BF16 : ModelType::F16);
    op.setLatent(model.isLatent);
    setDifferences(op, attention, Attention{});
  }

  template <class Op>
  void setDifferences(Op op, const Attention& attention, const Attention& usual) {
    if (attention.qHeads != usual.qHeads) op.setQHeads(attention.qHeads);
    if (attention.kvHeads != usual.kvHeads) op.setKvHeads(attention.kvHeads);
    if (attention.headDim != usual.headDim) op.setHeadDim(attention.headDim);
    if (attention.valueDim != usual.valueDim) op.setValueDim(attention.valueChannels());
    op.setSinks(attention.sinks && !usual.sinks);
    if (attention.window != usual.window || attention.isChunked != usual.isChunked) {
      const bool isChunk = attention.window > 0 ? attention.isChunked : usual.isChunked;
      isChunk ? op.setChunk(attention.window) : op.setSlidingWindow(attention.window);
    }
    if (attention.softcap != usual.softcap) {
      op.setSoftcapAttr(builder_.getF32FloatAttr(attention.softcap));
    }
    if (attention.scale && attention.scale != usual.scale) {
      op.setScaleAttr(builder_.getF32FloatAttr(*attention.scale));
    }
  }

  template <class Op>
  void writeLayout(Layout layout) {
    auto op = createBare<Op>();
    if (!layout.format) {
      op.setNone(true);
      return;
    }
    op.setFormat(layout.format.getSymName());
    op.setBits(layout.bits);
    if (layout.format.getParameters()) {
      op.setGroupAttr(builder_.getDenseI32ArrayAttr({layout.groupTokens, layout.groupChannels}));
    }
    if (layout.residual != ResidualKind::None) {
      op.setResidual(layout.residual);
      op.setResidualTokens(layout.residualTokens);
    }
    if (!layout.rotation.empty())
      op.setRotationAttr(builder_.getDenseI32ArrayAttr(layout.rotation));
    if (layout.mean != 0) op.setMean(layout.mean);
  }

  // One kvx.layers for each evenly spaced run of the layers.
  void writeRuns(llvm::ArrayRef<int> rest, llvm::function_ref<void()> writeBody) {
    while (!rest.empty()) {
      const int step = rest.size() > 1 ? rest[1] - rest[0] : 1;
      std::size_t count = 1;
      while (count < rest.size() && rest[count] - rest[count - 1] == step) ++count;

      const mlir::OpBuilder::InsertionGuard guard(builder_);
      enter(builder_.create<LayersOp>(location_, rest[0], rest[count - 1], step));
      writeBody();
      rest = rest.drop_front(count);
    }
  }

  void writeLayersWithoutCache(const Model& model) {
    std::vector<int> layers;
    for (int index = 0; index < std::ssize(model.layers); ++index) {
      if (!model.layers[index]) layers.push_back(index);
    }
    writeRuns(layers, [&] { createBare<AttentionOp>().setNone(true); });
  }

  void writeExceptions(const LayerClass& kind, const Layer& usual) {
    writeRuns(kind.members, [&] {
      const auto& [layouts, attention] = kind.layer;
      if (layouts[0] != usual.layouts[0]) writeLayout<KeysOp>(layouts[0]);
      if (layouts[1] != usual.layouts[1]) writeLayout<ValuesOp>(layouts[1]);
      if (attention != usual.attention) {
        setDifferences(createBare<AttentionOp>(), attention, usual.attention);
      }
    });
  }

  mlir::OpBuilder builder_;
  mlir::Location location_;
};

}  // namespace

int meanTokensOf(const Layout& layout, int dim, bool isLatent) {
  if (layout.mean != kMeanForHead) return layout.mean;
  // A page holds the wide latent too.
  const int tokens = isLatent ? 32 : dim <= 64 ? 128 : dim <= 128 ? 64 : 32;
  const bool mustDivide = layout.residual == ResidualKind::Block && layout.residualTokens % 16 == 0;
  return mustDivide ? std::gcd(tokens, layout.residualTokens) : tokens;
}

CacheSpec makeCacheSpec(const Design& design) {
  const int pinned = design.eviction.policy ? design.eviction.budget.pinFirst : 0;
  const int exactFirst = std::clamp(pinned, design.exactFirst, kExactFirst.most);
  // Where nothing is quantized, only pinned tokens have rows of their own, so that their keys can
  // be replaced.
  const int pinnedRows = std::min(pinned, kExactFirst.most);
  const Model& model = design.model;
  CacheSpec cache{.name = design.name};
  cache.classOfLayer.resize(model.layers.size(), kNoClass);
  for (const auto& [layer, members] : classify(design)) {
    for (const int member : members) {
      cache.classOfLayer[member] = static_cast<int>(cache.classes.size());
    }
    const Attention& attention = layer.attention;
    const int queryDim = attention.headDim + (model.isLatent ? attention.valueChannels() : 0);
    cache.classes.push_back({
        .dtype = model.dtype,
        .qHeads = attention.qHeads,
        .kvHeads = attention.kvHeads,
        .keys = makeTensor(layer.layouts[0], attention.headDim, model),
        .values = makeTensor(layer.layouts[1], attention.valueChannels(), model),
        .window = attention.window,
        .isChunked = attention.isChunked,
        .softcap = attention.softcap,
        .scale = attention.scale.value_or(static_cast<float>(1 / std::sqrt(queryDim))),
        .sinks = attention.sinks,
        .isLatent = model.isLatent,
        .exactFirst = layer.layouts[0].format || layer.layouts[1].format ? exactFirst : pinnedRows,
        .eviction = design.eviction.policy ? std::optional(design.eviction.rules) : std::nullopt,
    });
  }
  int mostQueryHeads = 1;
  for (const LayerSpec& layer : cache.classes) {
    mostQueryHeads = std::max(mostQueryHeads, layer.headRatio());
  }
  for (LayerSpec& layer : cache.classes) {
    if (layer.eviction) layer.eviction->mostQueryHeads = mostQueryHeads;
  }
  cache.budget = design.eviction.budget;
  return cache;
}

mlir::OwningOpRef<mlir::ModuleOp> makeModule(mlir::Location location, const Design& design) {
  mlir::OwningOpRef<mlir::ModuleOp> module = mlir::ModuleOp::create(location);
  ModuleWriter(*module).write(design);
  return module;
}

}  // namespace kvx
