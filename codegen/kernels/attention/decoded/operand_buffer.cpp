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

void OperandBuffer::multiply(FloatType type, const RowFragments& a, const Part& part,
                             RowSums& sums) const {
  if (!isForWarpgroups_) return multiplyAlone(type, a, part, sums);
  sums.resize(1);
  std::vector<Accumulator>& all = sums[0];
  const int first = part.firstColumn / 8;
  const auto addends =
      llvm::ArrayRef(all).take_front(part.endColumn / 8).drop_front(all.empty() ? 0 : first);
  const std::vector<Accumulator> results =
      warpgroupMma(type, a[0], first_ + (part.firstDepth * stride_ * 32 + part.firstColumn * 16),
                   part.endColumn - part.firstColumn, stride_, addends.vec());
  all.resize(std::max(all.size(), first + results.size()));
  llvm::copy(results, all.begin() + first);
}

void OperandBuffer::multiplyAlone(FloatType type, const RowFragments& a, const Part& part,
                                  RowSums& sums) const {
  const int end = part.endColumn / 8;
  sums.resize(a.size());
  for (std::vector<Accumulator>& row : sums) {
    if (row.empty()) row.assign(end, zeros());
  }
  for (int depth = 0; depth < std::ssize(a[0]); ++depth) {
    const int depthTile = part.firstDepth + depth;
    Words fragment;
    for (int i = part.firstColumn / 8; i < end; ++i) {
      Columns b;
      if (isForWarpgroups_) {
        const Address mine = first_ + team_.lane * 4 + (depthTile * stride_ * 32 + i * 128);
        b = {loadWord(mine), loadWord(mine + stride_ * 16)};
      } else {
        if (i % 2 == 0) fragment = loadWords(fragmentAt(i / 2, depthTile), 4);
        b = {fragment[i % 2], fragment[i % 2 + 2]};
      }
      for (const auto [fragments, row] : llvm::zip(a, sums)) {
        row[i] = mma(type, fragments[depth], b, row[i]);
      }
    }
  }
}

}  // namespace kvx::ir
