// A cache spelled out layer by layer: the form that specs are resolved to, and that both the
// CacheSpec and the resolved text are made from.
#pragma once

#include <mlir/IR/BuiltinOps.h>
#include <mlir/IR/OwningOpRef.h>

#include <array>
#include <string>
#include <vector>

#include "dsl/dialect/kvx_dialect.h"
#include "dsl/resolve/model.h"

namespace kvx {

// As a TensorSpec, but with its group as written, so that it can serve another head dim.
struct Layout {
  FormatOp format;  // null: as given
  int bits = 16;
  int groupTokens = 1, groupChannels = kWholeHead;
  ResidualKind residual = ResidualKind::None;
  int residualTokens = 0;
  std::vector<int> rotation;  // (size, stride, signed), or empty
  int mean = 0;               // tokens, or kMeanForHead

  bool operator==(const Layout&) const = default;
};

// The tokens of a mean. Its default costs a quarter of a bit for each number, or less, and keeps
// pages of one size whatever the head dim.
int meanTokensOf(const Layout& layout, int dim, bool isLatent);

using KeysAndValues = std::array<Layout, 2>;

struct EvictionDesign {
  PolicyOp policy;  // null: nothing is evicted
  Eviction rules;
  Budget budget;
  bool recentIsObserved = false;
};

// What holds where neither kvx.policy nor kvx.evict says otherwise.
inline constexpr Budget kUsualBudget{.heavyRatio = 0.25, .recentRatio = 0.25};

struct Design {
  std::string name;
  Model model;
  std::vector<KeysAndValues> layouts;  // one for each of the model's layers
  EvictionDesign eviction;
  int exactFirst = 0;  // as asked for; pinned tokens are exact as well
};

// The spec points to the regions of the formats and the policy.
CacheSpec makeCacheSpec(const Design& design);

// A self-contained module that resolves to the same design.
mlir::OwningOpRef<mlir::ModuleOp> makeModule(mlir::Location location, const Design& design);

}  // namespace kvx
