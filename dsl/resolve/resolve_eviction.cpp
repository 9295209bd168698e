// Eviction: the policy's defaults, then kvx.evict, then the flags.
#include <llvm/ADT/StringExtras.h>
#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Parser/Parser.h>

#include <cmath>

#include "dsl/dialect/limits.h"
#include "dsl/resolve/resolve.h"
#include "dsl/shipped.h"

namespace kvx {
namespace {

using llvm::StringRef;
using mlir::failed;
using mlir::failure;
using mlir::Location;
using mlir::LogicalResult;
using mlir::success;

// For a flag that turns on what the policy has no size for.
constexpr int kUsualPyramid = 7;
constexpr int kUsualPoolSize = 5;

// The spec's own policy of this name, or else the shipped one, which is added to the spec.
mlir::FailureOr<PolicyOp> findPolicy(mlir::ModuleOp spec, StringRef name, Location origin) {
  llvm::SmallVector<StringRef> known;
  for (PolicyOp policy : spec.getOps<PolicyOp>()) {
    if (policy.getName() == name) return policy;
    known.push_back(policy.getName());
  }
  if (const ShippedFile* file = findShipped(shippedPolicies(), name)) {
    if (failed(mlir::parseSourceString(file->text, spec.getBody(), spec.getContext(),
                                       file->name.str() + ".mlir"))) {
      return failure();
    }
    return llvm::cast<PolicyOp>(spec.getBody()->back());
  }
  for (const ShippedFile& file : shippedPolicies()) {
    if (!llvm::is_contained(known, file.name)) known.push_back(file.name);
  }
  return mlir::emitError(origin) << "there is no policy '" << name << "'; the policies are "
                                 << llvm::join(known, ", ");
}

void setAmount(mlir::Attribute amount, double& ratio, int& tokens) {
  if (!amount) return;
  const auto asRatio = llvm::dyn_cast<mlir::FloatAttr>(amount);
  const auto asTokens = llvm::dyn_cast<mlir::IntegerAttr>(amount);
  ratio = asRatio ? asRatio.getValueAsDouble() : 0;
  tokens = asTokens ? static_cast<int>(asTokens.getSInt()) : -1;
}

template <class Op>
void applyClauses(Op op, EvictionDesign& design) {
  Budget& budget = design.budget;
  setAmount(op.getHeavyAttr(), budget.heavyRatio, budget.heavyTokens);
  setAmount(op.getRecentAttr(), budget.recentRatio, budget.recentTokens);
  if (op.getRecentAttr()) design.recentIsObserved = llvm::isa<mlir::UnitAttr>(op.getRecentAttr());
  budget.pinFirst = op.getPinFirst().value_or(budget.pinFirst);
  budget.slack = op.getSlack().value_or(budget.slack);
  budget.minLength = op.getMinLength().value_or(budget.minLength);
  budget.threshold = asFloat(op.getThreshold()).value_or(budget.threshold);
  budget.pyramid = op.getPyramid().value_or(budget.pyramid);
  if (op.getSureAttr()) budget.sureShare = op.getSureAttr().getValueAsDouble();

  Eviction& rules = design.rules;
  if (const auto when = op.getAt()) rules.when = static_cast<Eviction::When>(*when);
  if (const auto scope = op.getScope()) rules.scope = static_cast<Eviction::Scope>(*scope);
  rules.observedQueries = op.getWindow().value_or(rules.observedQueries);
  rules.every = op.getEvery().value_or(rules.every);
  rules.decay = asFloat(op.getDecay()).value_or(rules.decay);
  if (const auto pooling = op.getPool()) {
    rules.pooling = static_cast<Eviction::Pooling>(*pooling);
    rules.poolSize = op.getPoolSize().value_or(1);
  }
  rules.simulates |= op.getSimulate();
  rules.hasThreshold |= op.getThreshold().has_value();
}

// So that no kernel keeps a signal that cannot change a priority.
void removeUnused(PolicyOp policy) {
  for (mlir::Operation& op : llvm::make_early_inc_range(llvm::reverse(policy.getBody().front()))) {
    if (op.use_empty() && !llvm::isa<YieldOp>(op)) op.erase();
  }
}

// False if the policy reads no summed attention.
bool averageAttention(PolicyOp policy) {
  const auto sums = llvm::filter_to_vector(policy.getBody().getOps<SignalOp>(), [](SignalOp op) {
    return op.getSignal() == SignalKind::Attention;
  });
  mlir::OpBuilder builder(policy.getContext());
  for (SignalOp sum : sums) {
    const Location at = sum.getLoc();
    builder.setInsertionPointAfter(sum);
    const mlir::Value queries = builder.create<SignalOp>(at, SignalKind::Queries);
    const mlir::Value one = builder.create<mlir::arith::ConstantOp>(at, builder.getF32FloatAttr(1));
    const mlir::Value divisor = builder.create<mlir::arith::MaxNumFOp>(at, queries, one);
    auto mean = builder.create<mlir::arith::DivFOp>(at, sum, divisor);
    sum.getResult().replaceAllUsesExcept(mean, mean);
  }
  return !sums.empty();
}

class EvictionResolver {
 public:
  EvictionResolver(CacheOp cache, const EvictionOverrides& flags)
      : cache_(cache), stated_(firstOp<EvictOp>(cache.getBody())), flags_(flags) {}

  mlir::FailureOr<EvictionDesign> run() {
    if (flags_.policy == kNoPolicy) return design_;
    if (!flags_.policy && !stated_) return refuseIdleFlags();
    if (failed(takePolicy()) || failed(applyBudgetFlags()) || failed(applyScoringFlags())) {
      return failure();
    }
    if (design_.recentIsObserved) design_.budget.recentTokens = design_.rules.observedQueries;
    if (failed(checkBudget())) return failure();
    design_.rules.priority = &design_.policy.getBody();
    for (SignalOp op : design_.policy.getBody().getOps<SignalOp>()) {
      design_.rules.signals.insert(static_cast<Signal>(op.getSignal()));
    }
    return design_;
  }

 private:
  using Flags = std::initializer_list<std::pair<bool, const char*>>;

  Location origin(StringRef flag) { return namedOrigin(cache_.getContext(), flag); }

  static std::string namesOfGiven(Flags flags) {
    llvm::SmallVector<StringRef> names;
    for (const auto& [given, name] : flags) {
      if (given) names.push_back(name);
    }
    return llvm::join(names, ", ");
  }

  // The flags that were given, or else what chose the policy.
  Location blame(const std::string& flags) {
    if (!flags.empty()) return origin(flags);
    return flags_.policy ? origin("--policy") : stated_.getLoc();
  }

  [[nodiscard]] std::string sizeFlags() const {
    return namesOfGiven({{flags_.heavyRatio.has_value(), "--heavy-ratio"},
                         {flags_.heavyTokens.has_value(), "--heavy-tokens"},
                         {flags_.recentRatio.has_value(), "--recent-ratio"},
                         {flags_.recentTokens.has_value(), "--recent-tokens"},
                         {flags_.pinFirst.has_value(), "--pin-first"}});
  }

  mlir::FailureOr<EvictionDesign> refuseIdleFlags() {
    const std::string sizes = sizeFlags();
    const std::string flags = namesOfGiven({{!sizes.empty(), sizes.c_str()},
                                            {flags_.slack.has_value(), "--slack"},
                                            {flags_.minLength.has_value(), "--min-length"},
                                            {flags_.threshold.has_value(), "--threshold"},
                                            {flags_.observedQueries.has_value(), "--window"},
                                            {flags_.pooling.has_value(), "--pooling"},
                                            {flags_.poolSize.has_value(), "--kernel-size"},
                                            {flags_.pyramid.has_value(), "--eviction-strategy"},
                                            {flags_.simulate == true, "--simulate"},
                                            {flags_.mean == true, "--mean"}});
    if (flags.empty()) return design_;
    return mlir::emitError(origin(flags)) << "would change nothing, since @" << cache_.getName()
                                          << " has no policy; give --policy";
  }

  LogicalResult takePolicy() {
    const std::string name = flags_.policy ? *flags_.policy : stated_.getPolicy().str();
    const auto policy = findPolicy(cache_->getParentOfType<mlir::ModuleOp>(), name, blame(""));
    if (failed(policy)) return failure();
    design_ = {.policy = *policy, .rules = {.policy = name}, .budget = kUsualBudget};
    removeUnused(*policy);
    applyClauses(*policy, design_);
    if (stated_ && stated_.getPolicy() == name) applyClauses(stated_, design_);
    return success();
  }

  LogicalResult take(int& field, std::optional<int> value, StringRef flag,
                     const Bounds& bounds = kBudgetTokens) {
    field = value.value_or(field);
    return checkBounds(origin(flag), bounds, value);
  }

  LogicalResult takeAmount(double& ratio, int& tokens, std::optional<double> ratioFlag,
                           std::optional<int> tokensFlag, const std::string& stem) {
    if (ratioFlag && tokensFlag) {
      return mlir::emitError(origin(stem + "-ratio"))
             << "give either this or " << stem << "-tokens";
    }
    if (!ratioFlag && !tokensFlag) return success();
    ratio = ratioFlag.value_or(0);
    tokens = -1;
    return failure(failed(checkRatio(origin(stem + "-ratio"), ratio)) ||
                   failed(take(tokens, tokensFlag, stem + "-tokens")));
  }

  LogicalResult applyBudgetFlags() {
    Budget& budget = design_.budget;
    if (flags_.recentRatio || flags_.recentTokens) design_.recentIsObserved = false;
    design_.rules.hasThreshold |= flags_.threshold.has_value();
    budget.threshold = flags_.threshold.value_or(budget.threshold);
    if (!std::isfinite(budget.threshold)) {
      return mlir::emitError(origin("--threshold")) << "must be finite in f32";
    }
    if (flags_.pyramid == false) budget.pyramid = 0;
    if (flags_.pyramid == true && budget.pyramid == 0) budget.pyramid = kUsualPyramid;
    return failure(failed(takeAmount(budget.heavyRatio, budget.heavyTokens, flags_.heavyRatio,
                                     flags_.heavyTokens, "--heavy")) ||
                   failed(takeAmount(budget.recentRatio, budget.recentTokens, flags_.recentRatio,
                                     flags_.recentTokens, "--recent")) ||
                   failed(take(budget.pinFirst, flags_.pinFirst, "--pin-first")) ||
                   failed(take(budget.slack, flags_.slack, "--slack")) ||
                   failed(take(budget.minLength, flags_.minLength, "--min-length")));
  }

  LogicalResult applyScoringFlags() {
    Eviction& rules = design_.rules;
    rules.simulates = flags_.simulate.value_or(rules.simulates);
    if (flags_.mean == true && !averageAttention(design_.policy)) {
      return mlir::emitError(origin("--mean"))
             << "would change nothing, since @" << rules.policy << " reads no summed attention";
    }
    if (rules.pooling == Eviction::Pooling::None) rules.poolSize = kUsualPoolSize;
    rules.pooling = flags_.pooling.value_or(rules.pooling);
    rules.poolSize = flags_.poolSize.value_or(rules.poolSize);
    if (rules.pooling == Eviction::Pooling::None) {
      rules.poolSize = 1;
      if (flags_.poolSize) {
        return mlir::emitError(origin("--kernel-size"))
               << "would change nothing, since nothing is pooled; give --pooling";
      }
    }
    return failure(
        failed(checkPoolSize(origin("--kernel-size"), flags_.poolSize)) ||
        failed(take(rules.observedQueries, flags_.observedQueries, "--window", kObservedQueries)));
  }

  LogicalResult checkBudget() {
    const Budget& budget = design_.budget;
    if (budget.heavyRatio == 0 && budget.recentRatio == 0 && budget.heavyTokens <= 0 &&
        budget.recentTokens <= 0 && budget.pinFirst == 0) {
      return mlir::emitError(blame(sizeFlags()))
             << "the budget would keep nothing, since heavy, recent and pin_first are all 0";
    }
    if (budget.pyramid != 0 && design_.rules.scope == Eviction::Scope::OneSet) {
      return mlir::emitError(blame(flags_.pyramid ? "--eviction-strategy" : ""))
             << "a pyramid gives layers different budgets, but @" << design_.rules.policy
             << " keeps one set for all layers";
    }
    return success();
  }

  CacheOp cache_;
  EvictOp stated_;
  const EvictionOverrides& flags_;
  EvictionDesign design_;
};

}  // namespace

mlir::FailureOr<EvictionDesign> resolveEviction(CacheOp cache, const EvictionOverrides& overrides) {
  return EvictionResolver(cache, overrides).run();
}

}  // namespace kvx
