// The queries' dot products with a sweep's keys, by fused multiply-adds. A lane has every eighth
// token, and sums over a quarter of the channels.
#pragma once

#include "codegen/kernels/attention/attention.h"
#include "codegen/kernels/attention/portable/sweep.h"

namespace kvx::ir {

using ForQueries = std::vector<F32>;

class KeyDots {
 public:
  KeyDots(const Pass& pass, const Queries& queries, int sweepTokens);

  // Loads the lane's share of the mean of bare keys, if they have one.
  [[nodiscard]] Words fetchMean(Address page, I32 firstToken) const;
  // For each of `laneTokens`.
  [[nodiscard]] std::vector<ForQueries> of(const Unit& unit, const Sweep& sweep,
                                           bool isCoded) const;

 private:
  [[nodiscard]] std::vector<F32> loadQuery(int query, I32 first, int further, bool isCoded) const;
  [[nodiscard]] ForQueries withCentre() const;
  [[nodiscard]] int lanesOfMean() const;
  void eachRunOfMean(llvm::function_ref<void(I32 channel, Bool exists)> body) const;
  [[nodiscard]] ForQueries withMean(const Words& pairs) const;

  const Pass& pass_;
  const TensorLayout& keys_;
  const Queries& queries_;
  int sweepTokens_;
  bool isBare_;
  ForQueries ofCentre_;
};

}  // namespace kvx::ir
