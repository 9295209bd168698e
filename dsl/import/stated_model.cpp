// kvx's own description of a model, which states every layer and leaves nothing to a family.
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include "dsl/import/fields.h"
#include "dsl/import/readers.h"

namespace kvx::importer {
namespace {

using nlohmann::json;

constexpr int kVersion = 1;

// A misspelled key would silently give its default.
void allowOnly(const Fields& fields, const Fields::Keys& keys) {
  for (const auto& entry : fields.object().items()) {
    if (llvm::is_contained(keys, entry.key())) continue;
    throw fields.refusal(entry.key(), "is unknown; the keys here are " + llvm::join(keys, ", "));
  }
}

Attention readLayer(const json& entry, std::size_t index) {
  const std::string name = "layers[" + std::to_string(index) + "]";
  if (!entry.is_object()) throw Refusal("'" + name + "' must be an object");
  const Fields layer(entry, name + ".");
  allowOnly(layer, {"sliding_window", "softcap", "scale"});
  return {.window = layer.count("sliding_window", 0).value_or(0),
          .softcap = static_cast<float>(layer.number("softcap").value_or(0)),
          .scale = layer.number("scale")};
}

}  // namespace

Model readStatedModel(const json& root) {
  const Fields file(root, "");
  if (const int version = file.requiredCount(kStatedModelKey); version > kVersion) {
    throw Refusal("has version " + llvm::Twine(version) + ", and this kvx reads version " +
                  llvm::Twine(kVersion));
  }
  allowOnly(file, {kStatedModelKey, "q_heads", "kv_heads", "head_dim", "value_dim", "dtype",
                   "sinks", "layers"});
  Model model{.qHeads = file.requiredCount("q_heads"),
              .headDim = file.requiredCount("head_dim"),
              .valueDim = file.count("value_dim"),
              .sinks = file.flag("sinks").value_or(false)};
  model.kvHeads = file.count("kv_heads").value_or(model.qHeads);
  const std::string type = file.text("dtype").value_or("f16");
  if (type != "f16" && type != "bf16") throw file.refusal("dtype", "must be f16 or bf16");
  if (type == "bf16") model.dtype = FloatType::BF16;

  const json* layers = file.list("layers");
  if (!layers) {
    model.layers.emplace_back();
    return model;
  }
  checkLayerCount(layers->size());
  for (const json& entry : *layers) model.layers.push_back(readLayer(entry, model.layers.size()));
  return model;
}

}  // namespace kvx::importer
