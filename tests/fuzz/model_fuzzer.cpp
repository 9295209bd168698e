// A GGUF file, or else a config.json.
#include "dsl/dialect/limits.h"
#include "dsl/import/fields.h"
#include "dsl/import/readers.h"
#include "tests/fuzz/fuzz.h"

void kvx::fuzz::tryInput(std::string_view bytes) try {
  const Model model = bytes.starts_with(importer::kGgufMagic) ? importer::readGguf(bytes)
                                                              : importer::readConfig(bytes);
  expect(std::ssize(model.layers) <= kLayerCount.most, "the layers are within their limit");
  for (const std::optional<Attention>& layer : model.layers) {
    if (!layer) continue;
    expect(layer->qHeads > 0 && layer->kvHeads > 0 && layer->headDim > 0, "a layer has heads");
    expect(layer->window >= (layer->isChunked ? 1 : 0),
           "a window is not negative, nor a chunk empty");
  }
} catch (const importer::Refusal& refusal) {
  expect(*refusal.what() != '\0', "a refusal says why");
}
