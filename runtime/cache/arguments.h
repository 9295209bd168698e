// Turns a caller's tensors into a kernel's arguments, and refuses those that do not fit.
#pragma once

#include "abi/class_layout.h"
#include "runtime/cache/layer_class.h"

namespace kvx::runtime {

struct StepTensors {
  kvx_abi_step_args arguments{};  // only the tensors and `rows` are filled in
  Address hints = 0;
};

// Fails unless each tensor has at least `neededRows` rows.
StepTensors checkStep(Action action, const kvx_step& step, const ClassLayout& layout,
                      DLDataType dtype, std::uint32_t neededRows, Driver& driver);

// The index, among the policy's signals, of the one that a read asks for.
std::uint32_t signalOf(const kvx_read& read, const Library& library);

// The read kernel's arguments for the first KV head. PageOwner::locate adds where its tokens lie.
kvx_abi_read_args checkRead(const kvx_read& read, const ClassLayout& layout,
                            std::uint32_t liveTokens, Driver& driver);

}  // namespace kvx::runtime
