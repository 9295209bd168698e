// Checks a caller's tensors against what a kernel expects. Every error names the tensor.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "runtime/device/driver.h"

namespace kvx::runtime {

inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};
inline constexpr DLDataType kInt32{kDLInt, 32, 1};
inline constexpr DLDataType kBytes{kDLUInt, 8, 1};

struct Axis {
  const char* unit;          // "head"
  std::uint32_t extent = 0;  // 0: any, which makes this the tensor's rows
};

inline constexpr Axis kRows{"row"};

struct TensorRule {
  const char* name;
  std::initializer_list<DLDataType> types;
  std::initializer_list<Axis> axes;  // the last is contiguous
  std::uint32_t alignment = 1;       // in elements, of every run of the last axis
  bool written = false;
  bool contiguous = false;
};

struct TensorView {
  Address address = 0;
  std::uint32_t rows = 0;
  std::array<std::uint32_t, 3> strides{};
};

TensorView checkTensor(const DLTensor* tensor, const TensorRule& rule, Driver& driver);

}  // namespace kvx::runtime
