// Where a stream's tokens are: in its pages, in its rings, or still in the step's tensors.
#pragma once

#include "codegen/kernels/page_layout.h"
#include "codegen/kernels/records.h"
#include "codegen/kernels/team.h"

namespace kvx::ir {

kvx_abi_tensor describeTensor(const TensorLayout& tensor);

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
  [[nodiscard]] I64 page(I32 index) const;
  [[nodiscard]] I32 ringTokens(Side side) const { return ringTokens_[side]; }
  [[nodiscard]] Address ringRow(Side side, I32 slot) const;

 private:
  const PageLayout& layout_;
  std::array<I32, 2> ringTokens_, ringOffset_;
  Address record_, table_;
  I32 tableMask_;
};

// What stays the same for all of a kernel's items.
struct StepContext {
  const LayerSpec& layer;
  const PageLayout& layout;
  const StepArguments& arguments;
  const Team& team;

  [[nodiscard]] Stream streamOf(const Item& item) const {
    return {layout, item.stream, item.table, item.tableMask, arguments.layer, arguments.maxDrop};
  }
};

// One item's stream as it was before the step, and the step's tokens.
struct Step : StepContext {
  // `records` holds the item and then the stream's header.
  Step(const StepContext& context, Address records);

  [[nodiscard]] I32 newLength() const { return header.length + item.tokens; }
  [[nodiscard]] I32 newFlushed(Side side) const;
  [[nodiscard]] Address stepRow(Side side, I32 slot) const;
  [[nodiscard]] Address exactRow(Side side, I32 slot) const;
  // Where this step raises the largest scale that the next will see.
  [[nodiscard]] Address nextLargestScale(Side side) const;

  Item item;
  Header header;
  Stream stream;
};

// Of a tensor [rows, heads, channels] of `type`.
Address rowOf(I64 tensor, const std::array<I32, 2>& strides, I32 row, I32 head, I32 elementBytes);

// `count` (4 or 8) channels of a 16-bit row as pairs, from a multiple of `count`; zero past the
// row's end, which is not looked for if `inside`.
Words loadChannels(const TensorLayout& tensor, Address row, I32 first, int count, bool inside);

}  // namespace kvx::ir
