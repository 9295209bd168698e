// Makes a step part of its head stream: its rows go to the rings, and the header moves on.
#pragma once

#include "codegen/kernels/source/own_cache.h"

namespace kvx::ir {

// Stores the step's rows in the rings before the step is over, if that overwrites no row that the
// step still reads. Of a head stream's items, the first that flushes does it.
void storeRowsEarly(const Step& step);

// Every finisher of a head stream calls this. The last one stores the rows, unless they were stored
// early, and advances the header. `flag` is a word of shared memory.
void finishStep(const Step& step, Address flag);

}  // namespace kvx::ir
