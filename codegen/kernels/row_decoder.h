// A thread block decodes one token's key and value to floats, with any rotation undone. A thread
// takes a channel.
#pragma once

#include <optional>

#include "codegen/kernels/rotation.h"
#include "codegen/kernels/source/source.h"

namespace kvx::ir {

class RowDecoder {
 public:
  RowDecoder(const LayerSpec& layer, const PageLayout& layout, const Team& team,
             const Source& source, Address shared)
      : layer_(layer), layout_(layout), team_(team), source_(source), row_{shared, 0} {}
  static int sharedBytes(const LayerSpec& layer);

  // Into the keys' and the values' tensors, either of which may be 0. With no slot, writes zeros.
  void write(const std::array<I64, 2>& tensors, I32 row, std::optional<I32> slot) const;
  // A row of such a tensor, or 0 if the tensor is 0.
  [[nodiscard]] I64 rowIn(I64 tensor, Side side, I32 row) const;
  // Into these rows, either of which may be 0. Where `narrows`, they have the model's type.
  void writeRows(const std::array<I64, 2>& rows, std::optional<I32> slot,
                 std::optional<Bool> narrows = {}) const;

 private:
  [[nodiscard]] Bool isCoded(Side side, I32 slot) const;
  [[nodiscard]] F32 decoded(Side side, I32 slot, I32 channel) const;
  void unrotateRow(Side side, I32 slot) const;
  [[nodiscard]] F32 value(Side side, I32 slot, I32 channel) const;
  [[nodiscard]] I32 narrowed(F32 number) const;

  const LayerSpec& layer_;
  const PageLayout& layout_;
  const Team& team_;
  const Source& source_;
  Rows row_;
};

}  // namespace kvx::ir
