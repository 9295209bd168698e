// Brings a warp its pages. Each warp has its own ring of them in shared memory, so that the main
// loop has no barrier across the block; with no stages, pages are read where they lie.
#pragma once

#include "codegen/kernels/stream.h"
#include "codegen/schedule.h"

namespace kvx::ir {

// Pages first, first + stride, ... below end.
struct PageRange {
  I32 first, end;
  int stride;
};

class PagePipeline {
 public:
  PagePipeline(const StepContext& context, const Target& target, int stages, Address buffers,
               Address signals);

  // The addresses that `start` needs. They can be asked for before the range's end is known.
  [[nodiscard]] std::vector<I64> lookUp(const Stream& stream, I32 first, int stride) const;
  void start(const PageRange& range, const std::vector<I64>& firstPages);
  // The body gets each page, and how many came before it.
  void forEach(const Stream& stream, const PageRange& range,
               llvm::function_ref<void(Address, I32)> body);

 private:
  void fetch(I32 stage, Address page) const;

  const Team& team_;
  int pageBytes_, stages_;
  bool bulk_;
  Address buffers_, signals_;
  Var<I32> stage_ = 0;
  Var<I32> parity_ = 0;
};

}  // namespace kvx::ir
