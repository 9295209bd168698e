// Turns a step's tensors into a kernel's arguments, and refuses those that do not fit.
#pragma once

#include "abi/class_layout.h"
#include "runtime/device/driver.h"

namespace kvx::runtime {

enum class Action : std::uint8_t { Step, Append };

struct StepTensors {
  kvx_abi_step_args arguments{};  // only the tensors and `rows` are filled in
  Address hints = 0;
};

// Fails unless each tensor has at least `neededRows` rows.
StepTensors checkStep(Action action, const kvx_step& step, const ClassLayout& layout,
                      DLDataType dtype, std::uint32_t neededRows, Driver& driver);

}  // namespace kvx::runtime
