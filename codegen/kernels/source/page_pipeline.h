// Brings a warp its pages. Each warp has its own ring of them in shared memory, so that the main
// loop has no barrier across the block. With no stages, or on a target without page copies, pages
// are read where they lie; a stage there touches the next page, to bring it into the cache.
#pragma once

#include "codegen/kernels/source/head_stream.h"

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

  // Asks for the addresses of a range's first pages, which need not wait until its end is known.
  void lookUp(const Stream& stream, I32 first, int stride);
  void start(const PageRange& range);
  // The body gets each page, and how many came before it.
  void forEach(const Stream& stream, const PageRange& range,
               llvm::function_ref<void(Address, I32)> body);

 private:
  void fetch(I32 stage, I32 lane, bool refills) const;
  void readInPlace(const Stream& stream, const PageRange& range,
                   llvm::function_ref<void(Address, I32)> body) const;

  const Team& team_;
  int pageBytes_, stages_;
  bool bulk_, touches_;
  Access access_;  // pages must not push a policy's logits out of the cache
  Address buffers_, signals_;
  Var<I64> pages_ = I64(0);  // the next 32, one to a lane
  Var<I32> stage_ = 0;
  Var<I32> parity_ = 0;
};

}  // namespace kvx::ir
