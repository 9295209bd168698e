// What becomes of a head stream's flushed tokens when it is cut short. Whole groups stay in their
// pages. A group that the cut divides is reopened: its tokens go back to the ring, decoded if the
// ring no longer has their rows.
#pragma once

#include <array>

#include "abi/class_layout.h"

namespace kvx::runtime {

using BySide = std::array<std::uint32_t, 2>;  // for keys and for values

// The most slots, up to `limits`, that each side can keep flushed.
BySide flushedWithin(const ClassLayout& layout, BySide flushed, BySide limits);

// Has the read kernel decode the slots from `begin` to `end` into the rings. False if there is
// none.
bool setReopenedSlots(BySide begin, BySide end, kvx_abi_read_args& arguments);

}  // namespace kvx::runtime
