// Decoded keys or values in shared memory, as the B operand of every warp of a thread block. Its
// columns are tokens of keys or channels of values, and its depth is the other axis.
#pragma once

#include "codegen/kernels/attention/decoded/row_softmax.h"

namespace kvx::ir {

class OperandBuffer {
 public:
  // `columns` is a multiple of 8.
  OperandBuffer(const Team& team, Method method, Address first, int columns);
  static int bytes(Method method, int columns, int depthTiles);

  // The fragment's rows become 16 columns.
  void store(I32 columnTile, I32 depthTile, const Fragment& fragment) const;
  // The same for the first register of a fragment, or its third if `depthHalf` is odd.
  void store(int columnTile, I32 depthHalf, I32 pair) const;

  struct Part {
    int firstDepth;  // a tile
    int firstColumn, endColumn;
  };
  // Adds `a`, times a part of the buffer, to the sums of its columns. Empty sums stand for zeros.
  void multiply(FloatType type, const RowFragments& a, const Part& part, RowSums& sums) const;
  // The same without the rest of the warpgroup, and more slowly.
  void multiplyAlone(FloatType type, const RowFragments& a, const Part& part, RowSums& sums) const;

 private:
  [[nodiscard]] Address fragmentAt(I32 columnTile, I32 depthTile) const;

  const Team& team_;
  // wgmma dictates the layout. For mma.sync, a lane finds its fragments as it stored them.
  bool isForWarpgroups_;
  Address first_;
  int stride_;  // in columns
};

}  // namespace kvx::ir
