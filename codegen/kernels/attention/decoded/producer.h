// The warps that bring a thread block's pages into shared memory, and decode them for the others.
#pragma once

#include "codegen/kernels/attention/decoded/decoded_tiles.h"
#include "codegen/kernels/attention/decoded/page_parameters.h"
#include "codegen/kernels/attention/decoded/sweep_queue.h"

namespace kvx::ir {

class Producer {
 public:
  using Parameters = std::array<PageParameters, 2>;

  // The whole thread block makes this, once.
  Producer(const KernelContext& context, const SharedLayout& shared, Access access,
           SweepQueue& queue);

  // `parameters` last as long as the item, since a gain must not rise while it is attended to.
  void produce(const SweptSegment& segment, Parameters& parameters);

 private:
  // A warp's tiles of one side, from tile `first` of the sweep.
  struct Strip {
    Side side;
    I32 first;
    DecodedTiles tiles;
  };

  [[nodiscard]] I32 firstToken(const SweptSegment& segment, I32 sweep) const;
  [[nodiscard]] Address page(I32 stage, I32 index) const;
  [[nodiscard]] Address prepared(I32 sweep, int byte) const;
  [[nodiscard]] I64 lookUp(const SweptSegment& segment, I32 sweep) const;
  void fetch(I32 stage, I64 pages) const;
  [[nodiscard]] std::vector<Address> pagesIn(I32 stage) const;
  void prepareAlone(const SweptSegment& segment, I32 sweep, Parameters& parameters) const;
  [[nodiscard]] Strip stripOf(const SweptSegment& segment, Side side, I32 sweep, I32 stage,
                              I32 index) const;
  void decodeSweep(const SweptSegment& segment, I32 sweep, I32 stage,
                   const Parameters& parameters) const;
  void decode(std::vector<Strip> strips, const Parameters& parameters) const;

  const KernelContext& context_;
  const Team& team_;
  const SharedLayout& shared_;
  SweepQueue& queue_;
  const SharedSweeps& sweeps_;
  Access access_;
  bool bulk_;
  Address landed_;    // an mbarrier for each stage
  RingCursor stage_;  // of the next sweep to be decoded
};

}  // namespace kvx::ir
