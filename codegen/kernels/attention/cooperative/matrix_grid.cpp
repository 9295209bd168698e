#include "codegen/kernels/attention/cooperative/matrix_grid.h"

#include <numeric>

namespace kvx {

GridShape::GridShape(const Target& target, int threads, int rows, int columns)
    : tileRows(static_cast<int>(target.opaqueMatrix.value().rows)),
      tileColumns(static_cast<int>(target.opaqueMatrix.value().columns)),
      tileDepth(static_cast<int>(target.opaqueMatrix.value().depth)),
      rowTiles(rows / tileRows),
      columnGroups(std::gcd(threads / target.subgroupSize, columns / tileColumns)),
      rowGroups(threads / target.subgroupSize / columnGroups),
      ownColumns(columns / tileColumns / columnGroups),
      ownRows((rowTiles + rowGroups - 1) / rowGroups) {}

namespace ir {

using lane::Operand;

MatrixGrid::MatrixGrid(const Team& team, int rows, int columns, int firstSum)
    : GridShape(team.target, team.threads, rows, columns),
      subgroup_(subgroupId()),
      firstSum_(firstSum) {}

// A subgroup that is left over repeats the last tile, and stores the same numbers.
I32 MatrixGrid::firstRow(int index) const {
  const I32 tile = subgroup_ / columnGroups + index * rowGroups;
  return ((index + 1) * rowGroups <= rowTiles ? tile : min(tile, rowTiles - 1)) * tileRows;
}

Bool MatrixGrid::isNeeded() const {
  return rowGroups <= rowTiles ? Bool(true) : subgroup_ / columnGroups < rowTiles;
}

I32 MatrixGrid::firstColumn(int index) const {
  return (subgroup_ % columnGroups + index * columnGroups) * tileColumns;
}

void MatrixGrid::eachSum(llvm::function_ref<void(int, I32, I32)> body) const {
  for (int i = 0; i < sums(); ++i) {
    body(firstSum_ + i, firstRow(i / ownColumns), firstColumn(i % ownColumns));
  }
}

void MatrixGrid::loadB(const Lines& from, int depth, int firstSlot) const {
  for (int i = 0; i < slotsOfB(depth); ++i) {
    matrixLoad(
        Operand::B, firstSlot + i,
        from.first + firstColumn(i % ownColumns) * from.stride + i / ownColumns * tileDepth * 2,
        from.stride);
  }
}

void MatrixGrid::multiply(const Lines& a, int depth, int firstSlotOfB) const {
  for (int step = 0; step < depth / tileDepth; ++step) {
    for (int row = 0; row < ownRows; ++row) {
      matrixLoad(Operand::A, 0, a.first + firstRow(row) * a.stride + step * tileDepth * 2,
                 a.stride);
      for (int column = 0; column < ownColumns; ++column) {
        matrixMultiply(firstSum_ + row * ownColumns + column, 0,
                       firstSlotOfB + step * ownColumns + column);
      }
    }
  }
}

void MatrixGrid::clear() const {
  for (int i = 0; i < sums(); ++i) matrixClear(firstSum_ + i);
}

void MatrixGrid::store(const Lines& to) const {
  eachSum([&](int slot, I32 row, I32 column) {
    matrixStore(slot, to.first + (column * to.stride + row * 4), to.stride);
  });
}

void MatrixGrid::load(const Lines& from) const {
  eachSum([&](int slot, I32 row, I32 column) {
    matrixLoad(Operand::Sum, slot, from.first + (column * from.stride + row * 4), from.stride);
  });
}

void MatrixGrid::scale(const Lines& factors, int spare) const {
  for (int column = 0; column < ownColumns; ++column) {
    matrixLoad(Operand::Sum, spare, factors.first + firstColumn(column) * factors.stride,
               factors.stride);
    for (int row = 0; row < ownRows; ++row)
      matrixScale(firstSum_ + row * ownColumns + column, spare);
  }
}

}  // namespace ir
}  // namespace kvx
