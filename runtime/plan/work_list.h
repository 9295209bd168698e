// Turns planned items into the linked lists that a kernel's thread blocks follow.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/memory/edits.h"
#include "runtime/memory/pool.h"
#include "runtime/plan/planner.h"

namespace kvx::runtime {

// Items that lie side by side, for a launch with one thread block for each.
struct Slice {
  Address items = 0;
  std::uint32_t count = 0;
};

// Writes each thread block's first item to `firstItems`, and the others, with the scratch that they
// need, to new allocations. Those are added to `memory`, which must be kept for as long as the list
// is used. The items are told where their scratch is.
void writeWorkList(std::span<PlannedItem> items, Address firstItems, std::uint32_t grid,
                   std::uint32_t partialBytes, Heap& heap, Edits& edits,
                   std::vector<Allocation>& memory);

// Writes those items once more, as slices of these sizes.
std::vector<Slice> writeSlices(std::span<const PlannedItem> items,
                               std::span<const std::uint32_t> sizes, Heap& heap, Edits& edits,
                               std::vector<Allocation>& memory);

}  // namespace kvx::runtime
