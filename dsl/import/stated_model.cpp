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

void readHeads(const Fields& fields, Attention& attention) {
  attention.qHeads = fields.count("q_heads").value_or(attention.qHeads);
  attention.kvHeads = fields.count("kv_heads").value_or(attention.kvHeads);
  attention.headDim = fields.count("head_dim").value_or(attention.headDim);
  if (const auto valueDim = fields.count("value_dim")) attention.valueDim = valueDim;
  attention.sinks = fields.flag("sinks").value_or(attention.sinks);
}

std::optional<Attention> readLayer(const json& entry, std::size_t index, Attention attention) {
  if (entry.is_null()) return std::nullopt;
  const std::string name = "layers[" + std::to_string(index) + "]";
  if (!entry.is_object()) throw Refusal("'" + name + "' must be an object, or null");
  const Fields layer(entry, name + ".");
  allowOnly(layer, {"q_heads", "kv_heads", "head_dim", "value_dim", "sinks", "sliding_window",
                    "chunk", "softcap", "scale"});
  readHeads(layer, attention);
  if (attention.kvHeads == 0) attention.kvHeads = attention.qHeads;
  const int window = layer.count("sliding_window", 0).value_or(0);
  const int chunk = layer.count("chunk", 0).value_or(0);
  if (window > 0 && chunk > 0) throw layer.refusal("chunk", "cannot go with a sliding_window");
  attention.window = std::max(window, chunk);
  attention.isChunked = chunk > 0;
  attention.softcap = static_cast<float>(layer.number("softcap").value_or(0));
  attention.scale = layer.number("scale");
  return attention;
}

}  // namespace

Model readStatedModel(const json& root) {
  const Fields file(root, "");
  if (const int version = file.requiredCount(kStatedModelKey); version > kVersion) {
    throw Refusal("has version " + llvm::Twine(version) + ", and this kvx reads version " +
                  llvm::Twine(kVersion));
  }
  allowOnly(file, {kStatedModelKey, "q_heads", "kv_heads", "head_dim", "value_dim", "dtype",
                   "sinks", "latent", "layers"});
  Attention usual{.qHeads = file.requiredCount("q_heads"),
                  .headDim = file.requiredCount("head_dim")};
  readHeads(file, usual);
  Model model{.isLatent = file.flag("latent").value_or(false)};
  const std::string type = file.text("dtype").value_or("f16");
  if (type != "f16" && type != "bf16") throw file.refusal("dtype", "must be f16 or bf16");
  if (type == "bf16") model.dtype = FloatType::BF16;

  const json* layers = file.list("layers");
  if (!layers) {
    model.layers.push_back(readLayer(json::object(), 0, usual));
    return model;
  }
  checkLayerCount(layers->size());
  for (const json& entry : *layers) {
    model.layers.push_back(readLayer(entry, model.layers.size(), usual));
  }
  return model;
}

}  // namespace kvx::importer
