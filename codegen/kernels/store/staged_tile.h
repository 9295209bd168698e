// One warp's view of up to 16 tokens that it is about to quantize: rotated, and less any mean.
#pragma once

#include "codegen/kernels/rotation.h"
#include "codegen/kernels/store/page_writer.h"

namespace kvx::ir {

class StagedTile {
 public:
  // The arguments are those of writeSlots.
  StagedTile(const KernelContext& context, const Source& source, Side side, Address scratch,
             FlushSize size, std::optional<Address> origins);
  static int scratchBytes(const TensorLayout& tensor, Scratch room);
  [[nodiscard]] int scratchBytes() const;

  // Whether the tile holds other pages' codes, which move as they are, and not numbers.
  [[nodiscard]] bool movesCodes() const { return origins_ && tensor_.groupTokens == 1; }
  struct Origin {
    Address page;
    I32 token;
  };
  [[nodiscard]] Origin originOf(I32 slot) const;

  // Finds the mean for the slots from `first`, as it is to be stored.
  void findMean(I32 first);
  [[nodiscard]] F32 mean(I32 channel) const;

  // The most that it holds at a time, which divides 16.
  [[nodiscard]] int tokens() const { return tokens_; }
  // The slots lie in one run of so many.
  void load(I32 begin, I32 end);
  [[nodiscard]] F32 at(I32 slot, I32 channel) const;

 private:
  [[nodiscard]] Address rowOf(I32 slot) const;
  [[nodiscard]] Address meanAt(I32 channel) const;
  void averageRows(I32 first);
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
  std::optional<Address> origins_;
  bool many_;
};

}  // namespace kvx::ir
