// The layers of a Hugging Face config.
#pragma once

#include <string>

#include "dsl/import/family.h"
#include "dsl/import/fields.h"

namespace kvx::importer {

int layerCountOf(const Fields& config, const Family& family);

// The size of the sliding window; 0 if the file gives none, or switches it off.
int windowOf(const Fields& config, const Family& family);

// kFull, kSliding, kChunked or kUncached for each layer. One that reads another's cache has none.
std::string layerKindsOf(const Fields& config, const Family& family, int layers);

}  // namespace kvx::importer
