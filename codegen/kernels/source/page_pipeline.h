// Brings a warp its pages. Each warp has its own buffers for them in shared memory, one for each
// stage, so that the main loop has no barrier across the thread block. With no stages, or on a
// target without page copies, pages are read where they lie; a stage there touches the next page,
// to bring it into the device's cache.
#pragma once

#include "codegen/kernels/source/source.h"
#include "codegen/kernels/work.h"

namespace kvx::ir {

// Pages first, first + stride, ... below end.
struct PageRange {
  I32 first, end;
  int stride;
};

class PagePipeline {
 public:
  PagePipeline(const KernelContext& context, int stages, Access access, Address buffers,
               Address mbarriers);

  // Loads the addresses of a range's first pages. This can be done before the range's end is known.
  void lookUp(const PageSource& source, I32 first, int stride);
  void start(const PageRange& range);
  // The body gets each page, and how many came before it.
  void forEach(const PageSource& source, const PageRange& range,
               llvm::function_ref<void(Address, I32)> body);

  // Whether pages stay in device memory, where a load that a branch waits for is slow.
  [[nodiscard]] bool readsInPlace() const { return stages_ == 0; }
  // If so, the page after the one that forEach has given, or that one again if it is the last.
  [[nodiscard]] Address nextPage() const { return nextPage_; }

 private:
  void fetch(I32 stage, I32 lane, bool refills) const;
  void readInPlace(const PageSource& source, const PageRange& range,
                   llvm::function_ref<void(Address, I32)> body);

  const Team& team_;
  int pageBytes_, stages_;
  bool bulk_, touches_;
  Access access_;
  Address buffers_, mbarriers_;
  Var<I64> pages_ = I64(0);  // the next 32, one to a lane
  Var<I32> stage_ = 0;
  Var<I32> parity_ = 0;
  I64 nextPage_;
};

}  // namespace kvx::ir
