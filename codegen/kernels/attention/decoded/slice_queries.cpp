#include "codegen/kernels/attention/decoded/slice_queries.h"

#include "codegen/kernels/attention/tensor_cores/tiles.h"

namespace kvx::ir {
namespace {

// The lane's numbers of its row, in the order of its warp's fragments.
std::vector<F32> readSlice(const TensorLayout& tensor, const Team& team, int tiles,
                           const Rows& rows, bool rotated) {
  const Quad quad(team);
  std::vector<F32> numbers;
  for (int half = 0; half < 2 * tiles; ++half) {
    const I32 wanted = team.warp * (2 * tiles) + half;
    const I32 channel = tensor.channelAt<I32>(min(wanted, 2 * tensor.channelTiles - 1), quad.t * 2);
    const bool mayRepeat = tiles * team.warps > tensor.channelTiles;
    const Bool exists = mayRepeat ? wanted < 2 * tensor.channelTiles : Bool(true);
    if (rotated && interleaves(tensor)) {
      for (const int e : {0, 1})
        numbers.push_back(loadFloat(rows.at(quad.g, unsorted(tensor, channel + e))));
    } else {
      llvm::append_range(numbers, loadFloats(rows.at(quad.g, channel), 2));
    }
    for (F32& number : llvm::MutableArrayRef(numbers).take_back(2)) {
      number = select(exists, number, F32(0.0F));
    }
  }
  return numbers;
}

}  // namespace

void rotateTogether(const TensorLayout& tensor, const Team& team, const Rows& rows) {
  const int each = roundUp(kRotatedQueries, team.warps) / team.warps;
  const I32 first = team.warp * each;
  syncShared();
  rotateInPlace(tensor, team, {rows.at(first, 0), rows.stride},
                clamp(kRotatedQueries - first, 0, each));
  syncShared();
}

void stageSliceQueries(const KernelContext& context, const Item& item, const ChannelSlices& slices,
                       Address common, Address own) {
  const Team& team = context.team;
  std::array<std::vector<QueryChannels>, 2> loaded;
  for (const Side side : slices.scored) {
    for (const int first : {0, kRotatedQueries})
      loaded[side].emplace_back(context, item, side, first, kRotatedQueries);
  }
  for (const Side side : slices.scored) {
    const TensorLayout& tensor = context.layout[side];
    const Rows rows{common, queryStride(tensor)};
    std::array<std::vector<F32>, 2> plain, rotated;
    for (const int rowHalf : {0, 1}) {
      loaded[side][rowHalf].store(rows);
      syncShared();
      rotated[rowHalf] = plain[rowHalf] = readSlice(tensor, team, slices.tiles[side], rows, false);
      if (tensor.spec->rotation) {
        rotateTogether(tensor, team, rows);
        rotated[rowHalf] = readSlice(tensor, team, slices.tiles[side], rows, true);
      }
      syncShared();
    }
    QueryFragments(team, slices.form(side, false), plain).park(own + slices.parkedAt(side, false));
    if (slices.form(side, true) == slices.form(side, false)) continue;
    QueryFragments(team, slices.form(side, true), rotated).park(own + slices.parkedAt(side, true));
  }
  team.syncLanes();
}

}  // namespace kvx::ir
