// kvx's own cache as a source. A head stream's tokens are in its pages, in its rings, or still in
// the step's tensors.
#pragma once

#include <optional>

#include "codegen/kernels/eviction/ledger.h"
#include "codegen/kernels/item_loop.h"
#include "codegen/kernels/source/exact_rows.h"
#include "codegen/kernels/source/source.h"
#include "codegen/kernels/work.h"

namespace kvx::ir {

// The addresses of one head stream's pages.
class PageTable : public PageSource {
 public:
  PageTable(Address first, I32 mask) : first_(first), mask_(mask) {}
  // The page table of the item's head stream, in the launch's layer.
  PageTable(const KernelContext& context, const Item& item);

  [[nodiscard]] Address entry(I32 index) const { return first_.at(index & mask_, 8); }
  [[nodiscard]] I64 page(I32 index) const override { return loadAddress(entry(index)); }

 private:
  Address first_;
  I32 mask_;
};

// The residual buffers of keys and of values in one head stream's record.
class Rings {
 public:
  Rings(const LayerSpec& layer, const PageLayout& layout, Address record, const Header& header,
        I32 maxDrop);

  [[nodiscard]] I32 tokens(Side side) const { return tokens_[side]; }
  [[nodiscard]] Address row(Side side, I32 slot) const;
  // Where an exact first slot's row goes when it is flushed.
  [[nodiscard]] Address firstRow(Side side, I32 slot) const;
  // One or the other, for a slot whose row is not in a page alone.
  [[nodiscard]] Address exactRow(Side side, I32 slot, I32 flushed) const;

 private:
  const PageLayout& layout_;
  Address record_;
  std::array<I32, 2> tokens_, offsets_;
  // When a policy takes pages out, later slots are renumbered but their rows stay where they are.
  I32 removedSlots_;
  int exactFirst_;
};

// The record of the item's head stream, in the launch's layer.
Address recordOf(const KernelContext& context, const Item& item);
// What stageRecords must bring for a Step.
std::vector<RecordToStage> recordsToStage(const KernelContext& context, const Item& item);

// One item's head stream as it was before the step, and the step's tokens.
struct Step : Work, Source {
  // `storesSurvivors` is for a kernel that comes after a policy, and so sees only those of the
  // step's tokens that the policy kept.
  Step(const KernelContext& context, Address records, bool storesSurvivors = false);

  [[nodiscard]] I64 page(I32 index) const override { return table.page(index); }
  [[nodiscard]] I32 length() const override { return header.length; }
  [[nodiscard]] I32 tokensSeen() const override { return header.position; }
  [[nodiscard]] I32 flushed(Side side) const override { return header.flushed[side]; }
  [[nodiscard]] Address exactRow(Side side, I32 slot) const override;

  [[nodiscard]] I32 newTokens() const { return storesSurvivors ? header.pending : item.tokens; }
  [[nodiscard]] I32 newLength() const { return header.length + newTokens(); }
  [[nodiscard]] I32 newFlushed(Side side) const;
  // The row of one of the step's own tokens.
  [[nodiscard]] Address stepRow(Side side, I32 slot) const;

  bool storesSurvivors;
  Header header;
  Address record;
  PageTable table;
  Rings rings;
  LedgerRecord policy;  // means nothing without a policy
  std::optional<Ledger> ledger;
};

// Whether the step fits the plan and its tensors. If not, sets the fault word for the host.
Bool isAsPlanned(const Step& step);

}  // namespace kvx::ir
