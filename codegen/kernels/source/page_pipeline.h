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

// Starts a copy to shared memory, of which each of the warp's lanes takes a share.
void copyByLanes(const Team& team, Address to, Address from, int bytes);

class PagePipeline {
 public:
  enum class Mode : std::uint8_t {
    ForWarp,
    // For a single stage. Its keys are replaced while its values are used, and the other way round,
    // which takes two mbarriers.
    BySides,
    // All warps share the buffers and make each call. The body of `forEach` must end in a barrier.
    ForBlock
  };
  PagePipeline(const KernelContext& context, int stages, Mode mode, Access access, Address buffers,
               Address mbarriers);

  // Loads the addresses of a range's first pages. This can be done before the range's end is known.
  void lookUp(const PageSource& source, I32 first, int stride);
  // Every other load, of instructions too, queues behind the copies. So unless `fillsStages`, this
  // asks for the first page alone, and `forEach` fills the other stages once that page is there.
  void start(const PageRange& range, bool fillsStages = false);
  // The body gets each page, and how many came before it.
  void forEach(const PageSource& source, const PageRange& range,
               llvm::function_ref<void(Address, I32)> body);

  [[nodiscard]] bool copiesBySides() const { return bySides_; }
  // If so, the body must call this once, between its last use of keys and its first of values.
  void turnToValues() const;

  // Whether pages stay in device memory, where a load that a branch waits for is slow.
  [[nodiscard]] bool readsInPlace() const { return stages_ == 0; }
  // If so, the page after the one that forEach has given, or that one again if it is the last.
  [[nodiscard]] Address nextPage() const { return nextPage_; }
  // The page and the token at which reading goes on, once it has come to `end` in the given page.
  [[nodiscard]] std::pair<Address, I32> after(Address page, I32 end) const {
    const Bool stays = end < pageTokens_;
    return {select(stays, page.device(), nextPage_), select(stays, end, I32(0))};
  }

 private:
  // Copies the page whose address that lane has. By sides, the stages are the keys and the values.
  void fetch(I32 stage, I32 lane, bool refills) const;
  void fillLaterStages(const PageRange& range) const;
  [[nodiscard]] Bool copies() const { return forBlock_ ? team_.warp == 0 : Bool(true); }
  void readInPlace(const PageSource& source, const PageRange& range,
                   llvm::function_ref<void(Address, I32)> body);

  const Team& team_;
  int pageTokens_, pageBytes_, keyBytes_, stages_;
  bool bySides_, forBlock_, bulk_, touches_;
  bool areFilled_ = false;  // the later stages
  Access access_;
  Address buffers_, mbarriers_;
  Var<I64> pages_ = I64(0);  // the next 32, one to a lane
  Var<I32> stage_ = 0;
  Var<I32> parity_ = 0;
  I64 nextPage_;
  // While the body runs: whether there is a page to refill its stage with, and the lane that has
  // it.
  Bool refills_;
  I32 refillLane_;
};

}  // namespace kvx::ir
