// The kernel that decodes a head stream's live tokens, or reopens flushed slots for a rewind. A
// thread block takes a run of slots.
#include "codegen/kernels/crowd.h"
#include "codegen/kernels/kernels.h"
#include "codegen/kernels/row_decoder.h"
#include "codegen/kernels/source/own_cache.h"

namespace kvx {
namespace ir {
namespace {

// Shared memory has a Crowd's words, and then the decoder's.
int sharedBytesOf(const LayerSpec& layer) {
  const int decoding = RowDecoder::sharedBytes(layer);
  return decoding > 0 || layer.eviction ? Crowd::kSharedBytes + decoding : 0;
}

class Reader : public Source {
 public:
  Reader(const LayerSpec& layer, const Team& team)
      : layer_(layer),
        team_(team),
        layout_(layer),
        header_(arguments_.record),
        table_(arguments_.table, arguments_.tableMask),
        rings_(layer, layout_, arguments_.record, header_, arguments_.maxDrop),
        first_(Visibility(layer, arguments_.window)
                   .firstSlot(header_.length, header_.position, header_.length)),
        oldest_(Visibility(layer, arguments_.window).oldest(header_.position)),
        reopens_(arguments_.rows == 0) {}

  [[nodiscard]] I64 page(I32 index) const override { return table_.page(index); }
  [[nodiscard]] I32 length() const override { return header_.length; }
  [[nodiscard]] I32 flushed(Side side) const override { return header_.flushed[side]; }
  [[nodiscard]] Address exactRow(Side side, I32 slot) const override {
    return rings_.exactRow(side, slot, header_.flushed[side]);
  }

  void read() const {
    const auto &begins = arguments_.reopenBegin, &ends = arguments_.reopenEnd;
    const I32 first = select(reopens_, min(begins[kKeys], begins[kValues]), first_);
    const I32 end = select(reopens_, max(ends[kKeys], ends[kValues]), header_.length);
    const I32 share = divideUp(end - first, gridSize());
    const I32 begin = min(first + blockId() * share, end);
    Var<I32> row = liveBefore(max(begin, first_));
    loop(begin, min(begin + share, end), 1, [&](I32 slot) {
      when(reopens_ | ((position(slot) >= oldest_) & (row < arguments_.rows)), [&] {
        writeRow(row, slot);
        row = row + 1;
      });
    });
    loop(liveBefore(header_.length) + blockId(), arguments_.rows, gridSize(),
         [&](I32 empty) { writeRow(empty, std::nullopt); });
  }

 private:
  [[nodiscard]] I32 position(I32 slot) const {
    return layer_.eviction ? loadWord(Address(arguments_.ledgerPositions).at(slot, 4)) : slot;
  }

  [[nodiscard]] I32 liveBefore(I32 slot) const {
    if (!layer_.eviction) return slot - first_;
    return Crowd(team_, Address::shared(0)).count(slot - first_, [&](I32 index) {
      return position(first_ + index) >= oldest_;
    });
  }

  void writeRow(I32 row, std::optional<I32> slot) const {
    const RowDecoder decoder(layer_, layout_, team_, *this, Address::shared(Crowd::kSharedBytes));
    if (slot) {
      const auto destination = [&](Side side, I64 tensor) {
        return select(within(*slot, arguments_.reopenBegin[side], arguments_.reopenEnd[side]),
                      rings_.row(side, *slot).device(), decoder.rowIn(tensor, side, row));
      };
      decoder.writeRows(
          {destination(kKeys, arguments_.keys), destination(kValues, arguments_.values)}, slot,
          reopens_);
    } else {
      decoder.write({arguments_.keys, arguments_.values}, row, slot);
    }
    when(isNonZero(arguments_.positions) & (team_.thread == 0), [&] {
      store(Address(arguments_.positions).at(row, 4), slot ? position(*slot) : I32(-1));
    });
    if (!layer_.eviction) return;
    when(isNonZero(arguments_.scores) & (team_.thread == 0), [&] {
      store(Address(arguments_.scores).at(row, 4),
            slot ? loadWord(Address(arguments_.ledgerSignal).at(*slot, 4)) : I32(0));
    });
  }

  const ReadArguments arguments_;
  const LayerSpec& layer_;
  const Team& team_;
  const PageLayout layout_;
  const Header header_;
  const PageTable table_;
  const Rings rings_;
  const I32 first_;   // no earlier slot is within the sliding window
  const I32 oldest_;  // the oldest position within it
  const Bool reopens_;
};

}  // namespace
}  // namespace ir

KernelModule buildReadKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                             const Target& target) {
  ir::Kernel kernel(context);
  const ir::Team team(target, target.warpIsSubgroup() ? 4 : 1);
  ir::Reader(layer, team).read();
  return kernel.finish("kvx_read", {team.threads, ir::sharedBytesOf(layer)});
}

}  // namespace kvx
