// --upgrade: what a library was built from, as its own folder records it.
#pragma once

#include "tools/gen/options.h"

namespace kvx::gen {

// The options that build the library in `folder` again, in place.
llvm::Expected<Options> optionsToRebuild(const std::string& folder);

}  // namespace kvx::gen
