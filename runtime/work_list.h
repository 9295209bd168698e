// Turns planned items into the linked lists that a kernel's blocks follow.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/edits.h"
#include "runtime/planner.h"
#include "runtime/pool.h"

namespace kvx::runtime {

// Writes each block's first item to `heads`, and the others, with the scratch that they need, to
// new blocks. Those are added to `memory`, which must be kept for as long as the list is used.
void writeWorkList(std::span<const PlannedItem> items, Address heads, std::uint32_t grid,
                   std::uint32_t partialBytes, Heap& heap, Edits& edits,
                   std::vector<Block>& memory);

}  // namespace kvx::runtime
