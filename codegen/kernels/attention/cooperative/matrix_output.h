// A tile's output, which the subgroups hold as sums with a column for each query. Only through
// shared memory can a thread reach its numbers.
#pragma once

#include "codegen/kernels/attention/cooperative/matrix_grid.h"
#include "codegen/kernels/attention/cooperative/query_threads.h"
#include "codegen/kernels/attention/pass.h"
#include "codegen/kernels/rotation.h"

namespace kvx::ir {

class MatrixOutput : public MatrixGrid {
 public:
  // The output's rows take the place of the workspace at `start`.
  MatrixOutput(const Pass& pass, const QueryThreads& threads, const CooperativeWorkspace& workspace,
               Address start);

  // Rotates the sum of the exact values, if the coded ones are rotated.
  void switchToCodedValues() const;
  // Each thread gives its query's factor, which passes through `scratch`.
  void scaleColumns(F32 factor, const Lines& scratch) const;
  // Leaves each channel where a rotation in place has it, if the values are coded.
  void toRows(F32 factor, bool areCoded) const;

 private:
  using Place = llvm::function_ref<I32(I32 position)>;
  [[nodiscard]] Lines lines() const { return {rows_.first, 4 * rows_.stride}; }
  void reorder(Place from, Place to, F32 factor) const;

  const Pass& pass_;
  const QueryThreads& threads_;
  Rows rows_;
};

}  // namespace kvx::ir
