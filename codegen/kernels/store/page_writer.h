// One warp writes tokens' codes, scales and offsets into a page.
#pragma once

#include "codegen/kernels/source/source.h"
#include "codegen/kernels/work.h"

namespace kvx::ir {

// A decode step flushes few tokens, with instructions that are not yet cached, so `Few` keeps the
// program short. `Many` unrolls it for a prompt.
enum class FlushSize : unsigned char { Few, Many };

// `sparesShared` is as in Target. Writing from `origins` needs the scratch that `false` gives.
int flushScratchBytes(const PageLayout& layout, bool sparesShared = false);

// The slots are whole groups of one page, and their numbers come from the source's exact rows,
// which must include all that share a mean with them. With
// `origins`, the slots count from the start of the page, and their numbers come from the flushed
// slots that are listed there.
void writeSlots(const KernelContext& context, const Source& source, Side side, Address page,
                const Slots& slots, Address scratch, FlushSize size,
                std::optional<Address> origins = std::nullopt);

}  // namespace kvx::ir
