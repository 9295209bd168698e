// Reads a model's geometry from the files that it is published in.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>

#include "dsl/resolve/model.h"

namespace kvx {

// `path` is a Hugging Face config.json, the folder that holds one, or a GGUF file, of which only
// the metadata is read. An error names the file and the key at fault.
llvm::Expected<Model> importModel(llvm::StringRef path);

}  // namespace kvx
