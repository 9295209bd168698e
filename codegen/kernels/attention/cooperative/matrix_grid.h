// Divides the tiles of a product among a thread block's subgroups. Each subgroup keeps to as few
// columns as can be, since it holds their B operands.
#pragma once

#include "codegen/kernels/team.h"

namespace kvx {

struct GridShape {
  GridShape(const Target& target, int threads, int rows, int columns);

  int tileRows, tileColumns, tileDepth;
  int rowTiles;
  int columnGroups, rowGroups;  // of subgroups
  int ownColumns, ownRows;      // in tiles
};

namespace ir {

// Rows, or columns, of numbers in shared memory.
struct Lines {
  Address first;
  int stride;  // in bytes
};

class MatrixGrid : public GridShape {
 public:
  // Its sums take the slots from `firstSum`.
  MatrixGrid(const Team& team, int rows, int columns, int firstSum);
  [[nodiscard]] int sums() const { return ownRows * ownColumns; }

  // Loads the subgroup's columns of B, of this depth, into the slots from `firstSlot`.
  [[nodiscard]] int slotsOfB(int depth) const { return ownColumns * (depth / tileDepth); }
  void loadB(const Lines& from, int depth, int firstSlot) const;
  void multiply(const Lines& a, int depth, int firstSlotOfB) const;

  // Whether the subgroup has any tile that no other has.
  [[nodiscard]] Bool isNeeded() const;

  void clear() const;
  void store(const Lines& to) const;
  void load(const Lines& from) const;
  // Each column of `factors` is as long as a tile's. `spare` is a slot for sums that is not in use.
  void scale(const Lines& factors, int spare) const;

 private:
  [[nodiscard]] I32 firstRow(int index) const;
  [[nodiscard]] I32 firstColumn(int index) const;
  void eachSum(llvm::function_ref<void(int slot, I32 row, I32 column)> body) const;

  I32 subgroup_;
  int firstSum_;
};

}  // namespace ir
}  // namespace kvx
