// The running block's shared memory. It checks bounds and alignment, and faults when two threads
// touch a word, one of them to change it, with no barrier between them.
#pragma once

#include "tests/emulator/kvx_prelude.cuh"

namespace kvx::emulator::shared {

void beginBlock(u32 bytes);
void endBlock();

// A barrier has completed: of the block, of its first warpgroup, or of the running thread's warp.
void orderBlock();
void orderFirstWarpgroup();
void orderWarp();

// Reads a word as tensor cores do, which see only the stores that a copy_fence has followed.
u32 readAsynchronously(u32 at);

}  // namespace kvx::emulator::shared
