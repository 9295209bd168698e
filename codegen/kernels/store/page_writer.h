// One warp writes tokens' codes, scales and offsets into a page.
#pragma once

#include "codegen/kernels/source/source.h"
#include "codegen/kernels/work.h"

namespace kvx::ir {

// A decode step flushes a token with code that is cold, so it wants little of it.
enum class FlushSize : unsigned char { Few, Many };

// `sparesShared` is as in Target; `origins` always need the larger scratch.
int flushScratchBytes(const PageLayout& layout, bool sparesShared = false);

// The slots are whole groups of one page, and come from the source's exact rows. With
// `origins` they count from the page's first, and come from the flushed slots that are listed
// there.
void writeSlots(const KernelContext& context, const Source& source, Side side, Address page,
                const Slots& slots, Address scratch, FlushSize size,
                std::optional<Address> origins = std::nullopt);

}  // namespace kvx::ir
