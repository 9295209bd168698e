// A GGUF file, or else a config.json.
#include <algorithm>

#include "dsl/dialect/limits.h"
#include "dsl/import/fields.h"
#include "dsl/import/readers.h"
#include "tests/fuzz/fuzz.h"

void kvx::fuzz::tryInput(std::string_view bytes) try {
  const Model model = bytes.starts_with(importer::kGgufMagic) ? importer::readGguf(bytes)
                                                              : importer::readConfig(bytes);
  if (model.layers.empty()) return;
  expect(std::ssize(model.layers) <= kLayerCount.most, "the layers are within their limit");
  expect(model.qHeads > 0 && model.kvHeads > 0 && model.headDim > 0, "a model has heads");
  expect(std::ranges::min(model.layers, {}, &Attention::window).window >= 0,
         "no window is negative");
} catch (const importer::Refusal& refusal) {
  expect(*refusal.what() != '\0', "a refusal says why");
}
