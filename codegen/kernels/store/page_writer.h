// One warp writes tokens' codes, scales and offsets into a page.
#pragma once

#include "abi/schedule.h"
#include "codegen/kernels/source/source.h"
#include "codegen/kernels/work.h"

namespace kvx::ir {

// A decode step flushes few tokens, with instructions that are not yet cached, so `Few` keeps the
// program short. `Many` unrolls it for a prompt.
enum class FlushSize : unsigned char { Few, Many };

// How much shared memory a flush may take. Where a target spares it, the scratch of several warps
// would keep other thread blocks from attending.
enum class Scratch : unsigned char { Ample, Spare, Scarce };
inline Scratch scratchFor(const Target& target, int warps, FlushSize size) {
  if (!target.sparesShared) return Scratch::Ample;
  return warps > 1 && size == FlushSize::Few ? Scratch::Scarce : Scratch::Spare;
}
// Of one warp. Writing from `origins` needs ample scratch.
int flushScratchBytes(const PageLayout& layout, Scratch scratch = Scratch::Ample);

inline FlushSize flushSizeOf(const Target& target, const Schedule& schedule) {
  const bool takesFew = schedule.queries <= kTile || target.sparesShared;
  return schedule.queries > 0 && takesFew ? FlushSize::Few : FlushSize::Many;
}

// The slots are whole groups of one page, and their numbers come from the source's exact rows,
// which must include all that share a mean with them. With
// `origins`, the slots count from the start of the page, and their numbers come from the flushed
// slots that are listed there. Groups of one channel may then be written by a whole
// thread block, as one warp.
void writeSlots(const KernelContext& context, const Source& source, Side side, Address page,
                const Slots& slots, Address scratch, FlushSize size,
                std::optional<Address> origins = std::nullopt);

}  // namespace kvx::ir
