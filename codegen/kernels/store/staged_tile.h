// One warp's view of up to 16 tokens that it is about to quantize: rotated, and less any mean.
#pragma once

#include "codegen/kernels/rotation.h"
#include "codegen/kernels/store/page_writer.h"

namespace kvx::ir {

// Where a repack finds the tokens of a page.
struct Origins {
  struct Place {
    Address page;
    I32 token;
  };
  [[nodiscard]] I32 slotFor(I32 slot) const { return loadWord(slots + slot * 4); }
  [[nodiscard]] Place placeFor(I32 slot) const {
    const I32 origin = slotFor(slot);
    return {source.page(origin / pageTokens), origin % pageTokens};
  }

  const Source& source;
  int pageTokens;
  Address slots;
  bool movesCodes;  // as they are; otherwise the tokens are decoded, and quantized again
};

class StagedTile {
 public:
  // The arguments are those of writeSlots.
  StagedTile(const KernelContext& context, const Source& source, Side side, Address scratch,
             FlushSize size, std::optional<Origins> origins);
  static int scratchBytes(const TensorLayout& tensor, Scratch room);
  [[nodiscard]] int scratchBytes() const;

  // Whether the tile holds other pages' codes, which move as they are, and not numbers.
  [[nodiscard]] bool movesCodes() const { return origins_ && origins_->movesCodes; }

  // The row after the tile's holds the mean that `at` takes out. The tile's own rows, of which
  // there are at least four, are free for other use until the next `load`.
  [[nodiscard]] const Rows& rows() const { return rows_; }
  [[nodiscard]] Address meanAt(I32 channel) const;
  [[nodiscard]] F32 mean(I32 channel) const { return loadFloat(meanAt(channel)); }

  // The most that it holds at a time, which divides 16.
  [[nodiscard]] int tokens() const { return tokens_; }
  // The slots lie in one run of so many.
  void load(I32 begin, I32 end);
  [[nodiscard]] F32 at(I32 slot, I32 channel) const;

 private:
  [[nodiscard]] Address rowOf(I32 slot) const;
  void stageFromPages(I32 first);
  void listRows(I32 begin, I32 end);

  const KernelContext& context_;
  const Source& source_;
  const Team& team_;
  const TensorLayout& tensor_;
  FloatType dtype_;
  Scratch room_;
  bool inPlace_;
  int tokens_;
  Rows rows_;
  std::optional<Origins> origins_;
  bool many_;
};

}  // namespace kvx::ir
