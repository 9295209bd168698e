// Makes a step part of its stream: its rows go to the rings, and the header moves on.
#pragma once

#include "codegen/kernels/source/head_stream.h"

namespace kvx::ir {

// Counts this block at `counter`, which is left at zero by the last of `expected`; that block sees
// all that the others wrote. `flag` is a word of shared memory.
Bool arrivesLast(const Team& team, Address counter, I32 expected, Address flag);

// By the stream's first flushing item, if that overwrites no row that the step still reads.
void storeRowsEarly(const Step& step);

// By each of the stream's finishers; the last one commits.
void finishStep(const Step& step, Address flag);

}  // namespace kvx::ir
