// A key that has one scale needs no decoding. Its codes are multiplied as they are, and the scale
// is applied to the product, in fp32:
//
//   q · k = (q · codes - centre * sum(q)) * scale
//
// The keys are then exact, and only a rotated query's rounding is left to mend, by a second term.
// A bf16 model can do without that term unless its logits are large, which each sweep finds out.
#pragma once

#include "codegen/kernels/attention/decoded/query_fragments.h"

namespace kvx::ir {

// What turns the products with one sweep's codes into those with its keys.
class LogitScales {
 public:
  // `first` is the sweep's first scale, as PageParameters prepared it with `gain`.
  LogitScales(const Pass& pass, llvm::ArrayRef<QueryFragments> queries, bool mayDropTerm,
              Address first, int tokens, I32 gain);

  // Whether the queries' second terms must be multiplied by the codes. A warp's lanes agree.
  [[nodiscard]] Bool needsSecondTerm() const { return needsSecondTerm_; }
  // The same for the means of the page whose parameters lie at `prepared`.
  [[nodiscard]] Bool meansNeedSecondTerm(const Pass& pass, Address prepared) const;
  // Both indices count among the lane's own, as in RowSoftmax.
  [[nodiscard]] F32 apply(F32 product, int query, int token) const;
  [[nodiscard]] F32 factor(int query) const { return summaries_[query].factor; }

 private:
  Decoding decoding_;
  bool isWhole_;  // the codes are whole numbers, and not small floats
  Words scales_;
  std::vector<QueryFragments::Summary> summaries_;
  F32 noise_ = 0.0F;  // the standard error of a logit, for each unit of a prepared number
  Bool needsSecondTerm_ = true;
};

}  // namespace kvx::ir
