// Brings a warp's rows of queries or keys to shared memory, for RowProducts.
#pragma once

#include "codegen/kernels/eviction/row_products.h"
#include "codegen/kernels/source/own_cache.h"

namespace kvx::ir {

class RowSources {
 public:
  // `floats` is the warp's scratch, and is used only if keys are rotated.
  RowSources(const Step& step, const RowShape& shape, Address floats);
  static int floatBytes(const TensorLayout& keys);

  // The step's queries `first`, `first + stride`, ..., numbered token * heads + head.
  void stageQueries(Address to, I32 first, int stride, bool withNormalizers) const;
  // Slots from `first`, the step's own included. Coded keys are rounded to 16 bits.
  void stageKeys(Address to, I32 first) const;

 private:
  [[nodiscard]] std::vector<Words> loadRow(Address row) const;
  void storeRow(Address to, const std::vector<Words>& chunks) const;
  void storeNotes(Address to, I32 position, F32 normalizer) const;
  void decodeRows(Address to, I32 slot, Bool isWanted) const;

  const Step& step_;
  const TensorLayout& keys_;
  const RowShape& shape_;
  Address floats_;
  // Four lanes share a row, each with eight channels of every chunk.
  I32 row_, channel_;
};

}  // namespace kvx::ir
