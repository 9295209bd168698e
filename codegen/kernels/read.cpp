// The kernel that decodes a head stream's live tokens. A thread block takes a run of slots, and a
// thread takes a channel.
#include "codegen/kernels/eviction/crowd.h"
#include "codegen/kernels/kernels.h"
#include "codegen/kernels/rotation.h"
#include "codegen/kernels/source/own_cache.h"
#include "codegen/layout/codec.h"

namespace kvx {
namespace ir {
namespace {

class Reader {
 public:
  Reader(const LayerSpec& layer, const Team& team)
      : layer_(layer),
        team_(team),
        layout_(layer),
        header_(arguments_.record),
        table_(arguments_.table, arguments_.tableMask),
        rings_(layer, layout_, arguments_.record, header_, arguments_.maxDrop),
        first_(Visibility(layer, arguments_.window).firstSlot(header_.length, header_.length)),
        oldest_(Visibility(layer, arguments_.window).oldest(header_.position)) {}

  void read() const {
    const I32 share = divideUp(header_.length - first_, gridSize());
    const I32 begin = min(first_ + blockId() * share, header_.length);
    Var<I32> row = liveBefore(begin);
    loop(begin, min(begin + share, header_.length), 1, [&](I32 slot) {
      when((position(slot) >= oldest_) & (row < arguments_.rows), [&] {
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

  [[nodiscard]] F32 value(Side side, I32 slot, I32 channel) const {
    Var<F32> number = 0.0F;
    const auto fromPage = [&] {
      const Address page = table_.page(slot / layout_.tokens);
      number = unrotated(layout_[side], channel, [&](I32 stored) {
        return decode(layout_[side], layer_.dtype, page, slot % layout_.tokens, stored);
      });
    };
    when(slot < header_.flushed[side], fromPage,
         [&] { number = loadNumber(layer_.dtype, rings_.row(side, slot) + channel * 2); });
    return number;
  }

  void writeRow(I32 row, std::optional<I32> slot) const {
    for (const Side side : {kKeys, kValues}) {
      const I64 to = side == kKeys ? arguments_.keys : arguments_.values;
      const int dim = layout_[side].dim;
      team_.eachThread(select(isNonZero(to), I32(dim), I32(0)), [&](I32 channel) {
        store(Address(to).at(row, 4 * dim) + channel * 4,
              slot ? value(side, *slot, channel) : F32(0.0F));
      });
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
};

}  // namespace
}  // namespace ir

KernelModule buildReadKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                             const Target& target) {
  ir::Kernel kernel(context);
  const ir::Team team(target, target.warpIsSubgroup() ? 4 : 1);
  ir::Reader(layer, team).read();
  return kernel.finish("kvx_read", {team.threads, layer.eviction ? ir::Crowd::kSharedBytes : 0});
}

}  // namespace kvx
