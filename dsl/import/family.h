// What a model's code fixes and its files leave unsaid, and the rules that both kinds of file
// share.
#pragma once

#include <llvm/ADT/StringRef.h>

#include <optional>

#include "dsl/import/fields.h"

namespace kvx::importer {

struct Family {
  int windowPeriod = 0;           // every nth layer has no window; 0: all have it
  bool periodStartsFull = false;  // that layer is the first of its period, not the last
  bool sinks = false;
  bool alibi = false;
  int alibiDepth = 0;  // only the model of so many layers has it
  std::optional<float> scale;
};

// `name` is a config's model_type, or a GGUF file's general.architecture.
Family familyOf(llvm::StringRef name);

// Whether `layer` is the last of each run of `period`; never, if that is 0.
inline bool endsPeriod(int layer, int period) { return period > 0 && (layer + 1) % period == 0; }

// For files that give no head dim.
int splitAmongHeads(const Fields& fields, const Fields::Keys& widthKeys, int heads);

// The scale of multi-head latent attention, whose logits YaRN sharpens.
float latentScale(int headDim, double yarnLogMultiplier, double yarnFactor);

// "the model uses FEATURE, which kvx does not support".
Refusal unsupported(const llvm::Twine& feature);

}  // namespace kvx::importer
