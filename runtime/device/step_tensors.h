// Turns a step's tensors into a kernel's arguments, and refuses those that do not fit.
#pragma once

#include <array>

#include "abi/class_layout.h"
#include "runtime/device/tensors.h"

namespace kvx::runtime {

enum class Action : std::uint8_t { Step, Append };

struct Hints {
  Address address = 0;
  std::uint32_t rows = 0;
  std::array<std::uint32_t, 2> strides{};  // of a row, and of a KV head
};

struct StepTensors {
  kvx_abi_step_args arguments{};  // only the tensors and `rows` are filled in
  Hints hints;
};

Hints checkHints(const DLTensor* hints, const ClassLayout& layout, Driver& driver);
// For the keys or the values of a step.
TensorView checkStored(const DLTensor* tensor, const char* name, int side,
                       const ClassLayout& layout, DLDataType dtype, Driver& driver);

// Fails unless each tensor has at least `neededRows` rows.
StepTensors checkStep(Action action, const kvx_step& step, const ClassLayout& layout,
                      DLDataType dtype, std::uint32_t neededRows, Driver& driver);

}  // namespace kvx::runtime
