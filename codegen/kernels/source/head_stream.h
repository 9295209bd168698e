// Where a stream's tokens are: in its pages, in its rings, or still in the step's tensors.
#pragma once

#include "codegen/kernels/eviction/ledger.h"
#include "codegen/kernels/team.h"
#include "codegen/layout/page_layout.h"

namespace kvx::ir {

// kvx_abi_flushed, on the device.
I32 flushedAt(const TensorLayout& tensor, I32 length);

// The slots [begin, end).
struct Slots {
  I32 begin, end;
};

class Stream {
 public:
  // `record` and `table` are those of the class's first layer.
  Stream(const PageLayout& layout, Address record, Address table, I32 tableMask, I32 layer,
         I32 maxDrop);

  [[nodiscard]] Address record() const { return record_; }
  [[nodiscard]] I32 recordBytes() const { return recordBytes_; }
  [[nodiscard]] Address tableEntry(I32 index) const;
  [[nodiscard]] I64 page(I32 index) const;
  [[nodiscard]] I32 ringTokens(Side side) const { return ringTokens_[side]; }
  [[nodiscard]] Address ringRow(Side side, I32 slot) const;
  // Rows stay where they are when a policy takes pages out from before them.
  void shiftRings(const Header& header) { ringShift_ = header.removedSlots; }

 private:
  const PageLayout& layout_;
  std::array<I32, 2> ringTokens_, ringOffset_;
  Address record_, table_;
  I32 tableMask_, recordBytes_;
  I32 ringShift_ = 0;
};

// What stays the same for all of a kernel's items.
struct StepContext {
  const LayerSpec& layer;
  const PageLayout& layout;
  const Inputs& arguments;
  const Team& team;
  // The kernel comes after a policy, and sees only those of the step's tokens that survived it.
  bool storesSurvivors = false;

  [[nodiscard]] Stream streamOf(const Item& item) const {
    return {layout, item.stream, item.table, item.tableMask, arguments.layer, arguments.maxDrop};
  }
};

// One item's stream as it was before the step, and the step's tokens.
struct Step : StepContext {
  Step(const StepContext& context, Address records);

  [[nodiscard]] I32 newTokens() const { return storesSurvivors ? header.pending : item.tokens; }
  [[nodiscard]] I32 newLength() const { return header.length + newTokens(); }
  [[nodiscard]] I32 newFlushed(Side side) const;
  [[nodiscard]] Address stepRow(Side side, I32 slot) const;
  [[nodiscard]] Address exactRow(Side side, I32 slot) const;
  // The largest scale that the step of this epoch sees.
  [[nodiscard]] Address largestScale(Side side, I32 epoch) const;

  Item item;
  Header header;
  Stream stream;
  LedgerRecord policy;  // means nothing without a policy
  std::optional<Ledger> ledger;
};

// Of a tensor [rows, heads, channels] of `type`.
Address rowOf(I64 tensor, const std::array<I32, 2>& strides, I32 row, I32 head, I32 elementBytes);

// `count` (4 or 8) channels of a 16-bit row as pairs, from a multiple of `count`; zero past the
// row's end, which is not looked for if `inside`.
Words loadChannels(const TensorLayout& tensor, Address row, I32 first, int count, bool inside);

}  // namespace kvx::ir
