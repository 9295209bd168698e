#include "codegen/kernels/row_decoder.h"

#include "codegen/layout/codec.h"

namespace kvx::ir {

int RowDecoder::sharedBytes(const LayerSpec& layer) {
  const bool rotates = layer.keys.rotation || layer.values.rotation;
  return rotates ? 4 * std::max(layer.keys.dim, layer.values.dim) : 0;
}

Bool RowDecoder::isCoded(Side side, I32 slot) const {
  return within(slot, layer_.exactFirst, source_.flushed(side));
}

F32 RowDecoder::decoded(Side side, I32 slot, I32 channel) const {
  return decode(layout_[side], layer_.dtype, source_.page(slot / layout_.tokens),
                slot % layout_.tokens, channel);
}

void RowDecoder::unrotateRow(Side side, I32 slot) const {
  const TensorLayout& tensor = layout_[side];
  syncShared();
  team_.eachThread(tensor.dim, [&](I32 channel) {
    store(row_.at(0, unsorted(tensor, channel)), decoded(side, slot, channel));
  });
  syncShared();
  when(team_.warp == 0, [&] { unrotateInPlace(tensor, team_, row_, 1); });
  syncShared();
}

F32 RowDecoder::value(Side side, I32 slot, I32 channel) const {
  Var<F32> number = 0.0F;
  const auto fromPage = [&] {
    number = layout_[side].spec->rotation ? loadFloat(row_.at(0, channel))
                                          : decoded(side, slot, channel);
  };
  when(isCoded(side, slot), fromPage,
       [&] { number = loadNumber(layer_.dtype, source_.exactRow(side, slot) + channel * 2); });
  return number;
}

void RowDecoder::write(const std::array<I64, 2>& tensors, I32 row, std::optional<I32> slot) const {
  writeRows({rowIn(tensors[kKeys], kKeys, row), rowIn(tensors[kValues], kValues, row)}, slot);
}

I64 RowDecoder::rowIn(I64 tensor, Side side, I32 row) const {
  return select(isNonZero(tensor), Address(tensor).at(row, 4 * layout_[side].dim).device(), I64(0));
}

void RowDecoder::writeRows(const std::array<I64, 2>& rows, std::optional<I32> slot,
                           std::optional<Bool> narrows) const {
  for (const Side side : {kKeys, kValues}) {
    const I64 to = rows[side];
    if (slot && layout_[side].spec->rotation) {
      when(isNonZero(to) & isCoded(side, *slot), [&] { unrotateRow(side, *slot); });
    }
    team_.eachThread(select(isNonZero(to), I32(layout_[side].dim), I32(0)), [&](I32 channel) {
      const F32 number = slot ? value(side, *slot, channel) : F32(0.0F);
      const auto asFloat = [&] { store(Address(to) + channel * 4, number); };
      if (!narrows) return asFloat();
      when(*narrows, [&] { storeHalf(Address(to) + channel * 2, narrowed(number)); }, asFloat);
    });
  }
}

// Quantization can take a finite value past the largest f16.
I32 RowDecoder::narrowed(F32 number) const {
  constexpr float kLargestF16 = 65504;
  if (layer_.dtype == FloatType::F16) {
    number = select(isNan(number), number, min(max(number, -kLargestF16), kLargestF16));
  }
  return pack(layer_.dtype, number, 0.0F);
}

}  // namespace kvx::ir
