// Tensors on the device, with filler around and between their elements that must stay as it is.
#pragma once

#include <cmath>
#include <memory>
#include <span>
#include <vector>

#include "kvx/kvx.h"
#include "tests/reference/numbers.h"

namespace kvx::conformance {

using DeviceMemory = std::shared_ptr<void>;
DeviceMemory allocate(std::size_t bytes);
// Tensors reuse memory, since a GPU is slow to allocate and free. This frees what is spare.
void freeSpareMemory();

DLDataType dataTypeOf(reference::Type type);
inline constexpr DLDataType kInt32 = {kDLInt, 32, 1};

// Where a tensor of [rows, heads, channels] or [rows, heads] lies in its memory.
struct Placement {
  int rowsBefore = 0;  // skipped by byte_offset
  int gap = 0;         // elements after each run of contiguous ones
  bool headsOutermost = false;
  float filler = NAN;
};

class Tensor {
 public:
  // Its contents are undefined until the first upload.
  Tensor(DLDataType type, std::vector<std::int64_t> shape, kvx_stream stream,
         const Placement& placement = {});

  // `values` are the first rows, packed. The other rows become filler.
  void upload(std::span<const float> values);
  // The first `count` values, packed. Stops if anything else was written.
  [[nodiscard]] std::vector<float> download(std::size_t count) const;
  [[nodiscard]] std::vector<float> download() const;

  // From now on get() shows only these rows.
  void showRows(std::int64_t first, std::int64_t count);
  // Valid until the tensor is moved.
  [[nodiscard]] DLTensor* get();

 private:
  [[nodiscard]] std::size_t elementBytes() const { return view_.dtype.bits / 8; }
  [[nodiscard]] std::vector<std::byte> filled() const;
  // Calls `visit(index, byte)` for the first `count` elements.
  template <class Visit>
  void forEachElement(std::size_t count, Visit visit) const;

  std::vector<std::int64_t> shape_, strides_;
  kvx_stream stream_;
  float filler_;
  std::size_t bytes_ = 0;
  DeviceMemory memory_;
  DLTensor view_{};
  std::size_t start_ = 0;  // of the first row, in bytes
};

}  // namespace kvx::conformance
