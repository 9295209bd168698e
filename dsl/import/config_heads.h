// The heads of a Hugging Face config's layers.
#pragma once

#include "dsl/import/family.h"
#include "dsl/import/fields.h"
#include "dsl/resolve/model.h"

namespace kvx::importer {

// Those that the config gives for the model as a whole.
Attention usualHeadsOf(const Fields& config, const Family& family);

// One entry for each of `kinds`, in which a layer's own heads and sinks replace the usual ones.
std::vector<Attention> headsByLayer(const Fields& config, const Family& family,
                                    const Attention& usual, llvm::StringRef kinds);

}  // namespace kvx::importer
