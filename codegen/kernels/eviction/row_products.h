// Dot products of many rows with many: a thread block holds one tile of 16-bit rows, and others
// pass by in shared memory. Scoring a prompt takes two such passes, and never keeps their products.
#pragma once

#include "abi/schedule.h"
#include "codegen/kernels/team.h"
#include "codegen/layout/page_layout.h"
#include "codegen/targets/target.h"

namespace kvx::ir {

// A warp brings up to this many rows to shared memory at a time. They are padded with zeros to
// whole chunks, and each is followed by two words about it.
inline constexpr int kWarpRows = 16;
inline constexpr int kChunkChannels = 32;

struct RowShape {
  RowShape(const TensorLayout& keys, const Target& target, const Schedule& schedule);

  int chunks;
  int notesByte, bytes;  // of a row
  int warps;
  int heldByWarp, stagedByWarp, held, passing;  // rows
  int sharedBytes;
};

struct Notes {
  I32 position;
  F32 normalizer;
};

class RowProducts {
 public:
  // Writes the warp's rows `first`, ... of a tile.
  using Stager = llvm::function_ref<void(Address to, I32 first)>;
  // Products of the lane's own rows with some of those passing, as [own][passing].
  using Products = std::vector<std::vector<F32>>;
  using User = llvm::function_ref<void(const std::vector<Notes>& passing, const Products&)>;

  RowProducts(const RowShape& shape, FloatType dtype, const Team& team, Address shared);

  void hold(Stager stage);
  // Multiplies the held tile by a passing one, or at least by that tile's first `count` rows.
  void multiply(Stager stage, I32 count, User use) const;

  // The lane's own rows, as indices into the held tile.
  [[nodiscard]] const std::vector<I32>& ownRows() const { return ownRows_; }
  [[nodiscard]] const std::vector<Notes>& ownNotes() const { return ownNotes_; }
  // Combines a number over the lanes that own the same row, each of which saw different rows pass.
  [[nodiscard]] F32 amongOwners(F32 mine, llvm::function_ref<F32(F32, F32)> combine) const;
  [[nodiscard]] Bool isFirstOwner() const;

 private:
  [[nodiscard]] Address row(I32 index) const { return shared_ + index * shape_.bytes; }
  [[nodiscard]] Notes notesOf(Address row) const;
  void multiplyOnTensorCores(I32 first, User use) const;
  void multiplyPortably(I32 first, User use) const;

  const RowShape& shape_;
  FloatType dtype_;
  const Team& team_;
  Address shared_;
  std::vector<I32> ownRows_;
  std::vector<Notes> ownNotes_;
  std::vector<std::vector<Fragment>> fragments_;  // [tile of rows][tile of channels]
};

}  // namespace kvx::ir
