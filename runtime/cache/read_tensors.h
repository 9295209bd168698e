// Turns a read's tensors into a kernel's arguments, and refuses those that do not fit.
#pragma once

#include "abi/class_layout.h"
#include "runtime/cache/layer_class.h"

namespace kvx::runtime {

// The index, among the policy's signals, of the one that a read asks for.
std::uint32_t signalOf(const kvx_read& read, const Library& library);

// The read kernel's arguments for the first KV head. PageOwner::locate adds where its tokens lie.
kvx_abi_read_args checkRead(const kvx_read& read, const ClassLayout& layout,
                            std::uint32_t liveTokens, Driver& driver);

}  // namespace kvx::runtime
