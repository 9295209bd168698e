// An engine's pool as a source. Everything is found by position, through the engine's tables.
#pragma once

#include "codegen/kernels/paged/arguments.h"
#include "codegen/kernels/source/source.h"
#include "codegen/kernels/work.h"

namespace kvx::ir {

// The slots whose codes are in pages once a request has so many tokens.
I32 writtenAt(const TensorLayout& tensor, const UnitLayout& unit, I32 length);

// One head stream, as it is when its request has `length` tokens.
class EnginePool : public Source {
 public:
  EnginePool(const LayerSpec& layer, const PageLayout& layout, const PoolArguments& pool,
             I32 request, I32 kvHead, I32 length);

  [[nodiscard]] I64 page(I32 index) const override;
  [[nodiscard]] I32 length() const override { return length_; }
  [[nodiscard]] I32 flushed(Side side) const override;
  [[nodiscard]] Address exactRow(Side side, I32 slot) const override;

  [[nodiscard]] I32 written(Side side, I32 length) const {
    return writtenAt(pageLayout_[side], unit_, length);
  }
  [[nodiscard]] I32 blockOf(I32 slot) const;
  [[nodiscard]] Address firstRow(Side side, I32 slot) const;
  [[nodiscard]] Address tailRow(Side side, I32 slot) const;
  [[nodiscard]] I32 tailRows() const { return pool_.tail.perBlock * pool_.tail.tableWidth; }

 private:
  [[nodiscard]] I32 number(const BlockArguments& blocks, I32 entry) const;
  [[nodiscard]] I32 entryOfUnit(I32 index) const;
  [[nodiscard]] Address block(const BlockArguments& blocks, I32 entry) const;
  [[nodiscard]] Address unit(I32 index) const;
  [[nodiscard]] int byteInRow(Side side) const;

  const PageLayout& pageLayout_;
  const PoolArguments& pool_;
  UnitLayout unit_;
  int exactFirst_;
  I32 request_, kvHead_, length_;
};

// One item's head stream as it was before the step, and the step's tokens.
struct PagedStep : Work, EnginePool {
  PagedStep(const KernelContext& context, Address records, const PoolArguments& pool);

  [[nodiscard]] Address exactRow(Side side, I32 slot) const override;
  [[nodiscard]] Address stepRow(Side side, I32 slot) const;
  [[nodiscard]] I32 newLength() const { return item.plannedLength; }
};

}  // namespace kvx::ir
