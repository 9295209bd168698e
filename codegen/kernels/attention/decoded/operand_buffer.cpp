#include "codegen/kernels/attention/decoded/operand_buffer.h"

namespace kvx::ir {
namespace {

int strideFor(Method method, int columns) {
  return method == Method::Wgmma ? columns : roundUp(columns, kTile);
}

}  // namespace

OperandBuffer::OperandBuffer(const Team& team, Method method, Address first, int columns)
    : team_(team),
      isForWarpgroups_(method == Method::Wgmma),
      first_(first),
      stride_(strideFor(method, columns)) {}

int OperandBuffer::bytes(Method method, int columns, int depthTiles) {
  return strideFor(method, columns) * depthTiles * kTile * 2;
}

Address OperandBuffer::fragmentAt(I32 columnTile, I32 depthTile) const {
  return first_ + team_.lane * 16 + columnTile * (kLanes * 16) + depthTile * (stride_ * 32);
}

void OperandBuffer::store(I32 columnTile, I32 depthTile, const Fragment& fragment) const {
  if (!isForWarpgroups_) {
    return storeWords(fragmentAt(columnTile, depthTile), {fragment.begin(), fragment.end()});
  }
  const I32 mine = team_.lane / kTile * stride_ + team_.lane % kTile;
  storeMatrices(first_ + mine * 16 + columnTile * (kTile * 16) + depthTile * (stride_ * 32),
                fragment);
}

void OperandBuffer::store(int columnTile, I32 depthHalf, I32 pair) const {
  ir::store(isForWarpgroups_
                ? first_ + team_.lane * 4 + depthHalf * (stride_ * 16) + columnTile * kTile * 16
                : fragmentAt(columnTile, depthHalf / 2) + depthHalf % 2 * 8,
            pair);
}

void OperandBuffer::multiply(FloatType type, const RowFragments& a, int firstDepth, int columns,
                             RowSums& sums) const {
  sums.resize(a.size());
  if (isForWarpgroups_) {
    std::vector<Accumulator>& all = sums[0];
    const auto addends = llvm::ArrayRef(all).take_front(columns / 8);
    const std::vector<Accumulator> results = warpgroupMma(
        type, a[0], first_ + firstDepth * stride_ * 32, columns, stride_, addends.vec());
    all.resize(std::max(all.size(), results.size()));
    llvm::copy(results, all.begin());
    return;
  }
  for (std::vector<Accumulator>& row : sums) {
    if (row.empty()) row.assign(columns / 8, zeros());
  }
  for (int depth = 0; depth < std::ssize(a[0]); ++depth) {
    for (int first = 0; first < columns / 8; first += 2) {
      const Words b = loadWords(fragmentAt(first / 2, firstDepth + depth), 4);
      for (const auto [fragments, row] : llvm::zip(a, sums)) {
        for (int i = first; i < std::min(first + 2, columns / 8); ++i) {
          row[i] = mma(type, fragments[depth], {b[i % 2], b[i % 2 + 2]}, row[i]);
        }
      }
    }
  }
}

}  // namespace kvx::ir
