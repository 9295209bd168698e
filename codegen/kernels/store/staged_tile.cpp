#include "codegen/kernels/store/staged_tile.h"

#include <numeric>

#include "codegen/kernels/source/exact_rows.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

// Scratch holds the rows as floats, skewed to keep a warp's accesses in different banks, and then
// any mean. Where shared memory is scarce, rows that are quantized as they are stay where they lie,
// and scratch has only their addresses.
int rowStride(const TensorLayout& tensor) { return tensor.paddedDim + 1; }
bool readsInPlace(const TensorLayout& tensor, Scratch room) {
  return room != Scratch::Ample && !tensor.spec->rotation && !tensor.meanType;
}

// Sixteen rows of a wider head would pass the 32 KiB that some devices have.
int rowsInScratch(const TensorLayout& tensor, Scratch room) {
  if (room == Scratch::Scarce) return kTile / 4;
  return tensor.paddedDim > 256 ? kTile / 2 : kTile;
}

}  // namespace

StagedTile::StagedTile(const KernelContext& context, const Source& source, Side side,
                       Address scratch, FlushSize size, std::optional<Origins> origins)
    : context_(context),
      source_(source),
      team_(context.team),
      tensor_(context.layout[side]),
      dtype_(context.layer.dtype),
      room_(origins ? Scratch::Ample : scratchFor(team_.target, team_.warps, size)),
      inPlace_(readsInPlace(tensor_, room_)),
      tokens_(inPlace_ ? kTile : rowsInScratch(tensor_, room_)),
      rows_{scratch, rowStride(tensor_)},
      origins_(origins),
      many_(size == FlushSize::Many) {}

int StagedTile::scratchBytes(const TensorLayout& tensor, Scratch room) {
  if (readsInPlace(tensor, room)) return kTile * 8;
  return (rowsInScratch(tensor, room) * rowStride(tensor) +
          (tensor.meanType ? tensor.paddedDim : 0)) *
         4;
}

int StagedTile::scratchBytes() const { return scratchBytes(tensor_, room_); }

// Exact first tokens must not widen a group, so a later token of the group stands in for them.
Address StagedTile::rowOf(I32 slot) const {
  const int exact = context_.layer.exactFirst;
  const int height = tensor_.spec->groupTokens;
  if (height > 1 && exact % height != 0) {
    slot = select(slot < exact / height * height, slot, max(slot, exact));
  }
  return source_.exactRow(tensor_.side, slot);
}

Address StagedTile::meanAt(I32 channel) const {
  return rows_.at(tokens_, unsorted(tensor_, channel));
}

// Stages decoded values, still rotated, or else the codes themselves.
void StagedTile::stageFromPages(I32 first) {
  const I32 row = team_.lane % tokens_;
  const Origins::Place origin = origins_->placeFor(first + row);
  const auto copy = [&](I32 channel) {
    const F32 number = movesCodes() ? toFloat(loadCode(tensor_, origin.page, origin.token, channel))
                                    : decode(tensor_, dtype_, origin.page, origin.token, channel);
    store(rows_.at(row, unsorted(tensor_, channel)), number);
  };
  loop(team_.lane / tokens_, tensor_.paddedDim, team_.lanes / tokens_, copy,
       team_.target.unrolls ? 4 : 1);
  team_.syncLanes();
}

void StagedTile::listRows(I32 begin, I32 end) {
  when(team_.lane < kTile, [&] {
    const I32 slot = clamp(begin - begin % kTile + team_.lane, begin, end - 1);
    const I64 row = rowOf(slot).device();
    storeWords(rows_.first + team_.lane * 8, {lowWord(row), highWord(row)});
  });
  team_.syncLanes();
}

// Brings rows of one tile into scratch, rotated. Each lane keeps to one row, since a row's
// address is costly to compute.
void StagedTile::load(I32 begin, I32 end) {
  if (origins_) return stageFromPages(begin - begin % tokens_);
  if (inPlace_) return listRows(begin, end);
  const int inFlight = many_ ? std::gcd(4, (tensor_.channelTiles + 1) / 2) : 1;
  I32 laneBits = 1;  // the fewer rows there are, the more lanes share each
  for (int bits = 2; bits <= 4 && !many_; ++bits) {
    laneBits = select(end - begin <= kLanes >> bits, I32(bits), laneBits);
  }
  const I32 slot = begin + (team_.lane >> laneBits);
  const I32 stride = I32(kTile) << laneBits;
  const I32 mine = team_.lane * kTile % stride;
  const Address row = rowOf(min(slot, end - 1));
  const bool inside = tensor_.dim % (2 * kTile) == 0;
  loop(mine, select(slot < end, I32(tensor_.paddedDim), I32(0)), stride * inFlight, [&](I32 first) {
    std::vector<Words> loaded;
    for (int i = 0; i < 2 * inFlight; ++i) {
      const I32 further = stride * (i / 2) + i % 2 * 8;
      loaded.push_back(inside ? loadChannels(tensor_, row + first * 2, further, 8, true)
                              : loadChannels(tensor_, row, first + further, 8, false));
    }
    for (int i = 0; i < 2 * inFlight; ++i) {
      const I32 further = stride * (i / 2) + i % 2 * 8;
      when(inside ? Bool(true) : first + further < tensor_.paddedDim, [&] {
        const Address to = rows_.at(slot % tokens_, first) + further * 4;
        for (int c = 0; c < 8; ++c) store(to + 4 * c, unpack(dtype_, loaded[i][c / 2], c % 2));
      });
    }
  });
  team_.syncLanes();
  rotateInPlace(tensor_, team_, {rows_.at(begin % tokens_, 0), rows_.stride}, end - begin);
}

F32 StagedTile::at(I32 slot, I32 channel) const {
  if (!inPlace_) {
    const F32 number = loadFloat(rows_.at(slot % tokens_, unsorted(tensor_, channel)));
    return tensor_.meanType && !movesCodes() ? number - mean(channel) : number;
  }
  const Address row = loadAddress(rows_.first + slot % kTile * 8);
  const Bool exists = tensor_.dim == tensor_.paddedDim ? Bool(true) : channel < tensor_.dim;
  const I32 half = loadHalf(row + select(exists, channel, 0) * 2, Access::Streaming);
  return select(exists, unpack(dtype_, half, 0), F32(0.0F));
}

}  // namespace kvx::ir
