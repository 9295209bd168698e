#include "dsl/import/family.h"

#include <llvm/ADT/StringSwitch.h>

#include <cmath>

namespace kvx::importer {

Family familyOf(llvm::StringRef name) {
  name.consume_back("_text");
  return llvm::StringSwitch<Family>(name)
      .Cases("gemma2", "vaultgemma", {.windowPeriod = 2})
      .Case("gemma3", {.windowPeriod = 6})
      .Case("gemma3n", {.windowPeriod = 5, .scale = 1})
      .Case("gemma4", {.windowPeriod = 6, .scale = 1})
      // OLMo 3 is olmo2 in GGUF, and OLMo 2 has no window.
      .Cases("afmoe", "cohere2", "exaone4", "olmo2", "olmo3", {.windowPeriod = 4})
      .Case("smallthinker", {.windowPeriod = 4, .periodStartsFull = true})
      .Cases("gpt_oss", "gpt-oss", {.windowPeriod = 2, .sinks = true})
      .Cases("granite_swa", "granitemoe_swa", {.sinks = true})
      .Cases("bloom", "mpt", "refact", "gpt_refact", {.alibi = true})
      .Case("baichuan", {.alibiDepth = 40})
      .Default({});
}

int splitAmongHeads(const Fields& fields, const Fields::Keys& widthKeys, int heads) {
  const int width = fields.requiredCount(widthKeys);
  if (width % heads == 0) return width / heads;
  throw Refusal("no head dim is given, and the model's width, " + llvm::Twine(width) +
                ", is not a multiple of its " + llvm::Twine(heads) + " heads");
}

float latentScale(int headDim, double yarnLogMultiplier, double yarnFactor) {
  const double gain = yarnFactor > 1 ? 1 + yarnLogMultiplier * std::log(yarnFactor) : 1;
  return static_cast<float>(gain * gain / std::sqrt(headDim));
}

Refusal unsupported(const llvm::Twine& feature) {
  return Refusal("the model uses " + feature + ", which kvx does not support");
}

}  // namespace kvx::importer
