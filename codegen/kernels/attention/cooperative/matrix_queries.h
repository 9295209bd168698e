// A tile's queries, which the subgroups hold as the B operand of the product with the keys.
#pragma once

#include "codegen/kernels/attention/cooperative/matrix_grid.h"
#include "codegen/kernels/attention/cooperative/query_threads.h"
#include "codegen/kernels/attention/pass.h"

namespace kvx::ir {

class MatrixQueries {
 public:
  // The queries pass through the workspace at `start`.
  MatrixQueries(const Pass& pass, const QueryThreads& threads, const MatrixGrid& logits,
                const CooperativeWorkspace& workspace, Address start);

  void start();
  // Rotated keys need other queries than exact ones do, and the matrices hold only one kind.
  void prepare(Bool codedKeys);

  // Turns a product with the thread's query into a logit.
  [[nodiscard]] F32 factor() const { return factor_; }
  // Over the thread's own channels, whose means are the pairs in `means`.
  [[nodiscard]] F32 timesMean(const Words& means) const;

 private:
  void load(Bool rotated);

  const Pass& pass_;
  const QueryThreads& threads_;
  const MatrixGrid& logits_;
  const CooperativeWorkspace& workspace_;
  Address start_;
  Var<I32> held_ = -1;                 // whether they are rotated, once there are any
  std::vector<Var<F32>> ownChannels_;  // of the thread's query, with its gain
  Var<F32> factor_ = 0.0F;
};

}  // namespace kvx::ir
