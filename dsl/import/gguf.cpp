// A GGUF file's metadata, read as llama.cpp reads it.
#include <algorithm>

#include "dsl/import/family.h"
#include "dsl/import/fields.h"
#include "dsl/import/readers.h"

namespace kvx::importer {
namespace {

using llvm::StringRef;
using nlohmann::json;

constexpr int kFileTypeBf16 = 32;
constexpr StringRef kDraftLayers = "nextn_predict_layers";
constexpr StringRef kLatentDim = "attention.kv_lora_rank";
constexpr StringRef kLatentKeyDim = "attention.key_length_mla";
constexpr StringRef kLatentValueDim = "attention.value_length_mla";

// The members whose keys start with `prefix`, without it.
json under(const json& metadata, StringRef prefix) {
  json members = json::object();
  for (const auto& [name, value] : metadata.items()) {
    if (StringRef key = name; key.consume_front(prefix)) members[key.str()] = value;
  }
  return members;
}

void checkMetadataKeys(const Fields& file, const Family& family) {
  if (file.flag(family.keys("is_causal")) == false) throw unsupported("bidirectional attention");
  const Fields::Keys latentKeys{kLatentKeyDim, kLatentValueDim, kLatentDim,
                                "attention.q_lora_rank"};
  family.checkKeys(file, family.isLatent() ? latentKeys : Fields::Keys());
}

// Recurrent layers have no KV heads, and the last layers may share a cache or only draft tokens.
std::vector<int> cachedLayers(const Fields& file, const Family& family,
                              const std::vector<int>& qHeads, const std::vector<int>& kvHeads) {
  const int layers = static_cast<int>(qHeads.size());
  const int owners = layers - file.count(family.keys("num_kv_shared_layers"), 0).value_or(0) -
                     file.count(kDraftLayers, 0).value_or(0);
  const int period = file.count(family.keys("attention_period")).value_or(1);
  const auto recurrent = file.countPerLayer(family.keys("recurrent_layer_flags")[0], layers);
  std::vector<int> cached;
  for (int i = 0; i < owners; ++i) {
    const bool attends = recurrent ? (*recurrent)[i] == 0 : (i + 1) % period == 0;
    if (!attends || qHeads[i] == 0 || kvHeads[i] == 0) continue;
    cached.push_back(i);
  }
  return cached;
}

void readDims(const Fields& file, const Family& family, LayerKind kind, Attention& layer) {
  const auto headDim = file.count({kLatentKeyDim, family.keys("head_dim")[0]});
  layer.headDim =
      headDim ? *headDim : splitAmongHeads(file, family.keys("hidden_size"), layer.qHeads);
  layer.valueDim = file.count({kLatentValueDim, family.keys("v_head_dim")[0]});
  if (kind == kSliding) {
    const int valueDim = layer.valueChannels();
    layer.headDim = file.count(family.keys("sliding_head_dim")).value_or(layer.headDim);
    layer.valueDim = file.count(family.keys("sliding_v_head_dim")).value_or(valueDim);
  }
}

std::optional<float> ggufScaleOf(const Fields& file, const Family& family, const Attention& layer) {
  const double given = file.number(family.keys("attention_multiplier")).value_or(0);
  if (given != 0) return given;
  if (const auto multiplier = file.number("rope.scaling.yarn_log_multiplier");
      multiplier && family.isLatent()) {
    return latentScale(layer.headDim, *multiplier, file.number("rope.scaling.factor").value_or(1));
  }
  return family.scale(file, layer.qHeads, layer.headDim);
}

// kFull, kSliding or kChunked for each layer.
std::string kindsOf(const Fields& file, const Family& family, int layers) {
  const StringRef windowKey = family.keys("sliding_window")[0];
  const StringRef patternKey = family.keys("sliding_window_pattern")[0];
  std::string kinds(layers, kFull);
  if (file.count(windowKey, 0).value_or(0) == 0) return kinds;
  const LayerKind local = family.hasLayersOf(kChunked) ? kChunked : kSliding;
  // Families with a sliding window often have sink logits or a scale too, and the metadata states
  // neither.
  if (!family.hasLayersOf(local) && !family.hasLayersOf(kUnstated)) {
    throw family.notUnderstood(file, windowKey);
  }
  if (const json* pattern = file.find(patternKey); pattern && pattern->is_array()) {
    const std::vector<int> isLocal = file.countPerLayer(patternKey, layers).value();
    for (int i = 0; i < layers; ++i) kinds[i] = isLocal[i] != 0 ? local : kFull;
    return kinds;
  }
  kinds = family.layerKinds(layers, file.count(patternKey, 0));
  if (StringRef(kinds).contains(kUnstated)) throw file.refusal(patternKey, "is missing");
  std::ranges::replace_if(kinds, [&](char kind) { return kind != local; }, kFull);
  return kinds;
}

}  // namespace

Model readGguf(StringRef bytes) {
  const json metadata = readGgufMetadata(bytes);
  const Fields general(metadata, "");
  if (const int part = general.count("split.no", 0).value_or(0); part > 0) {
    throw Refusal("is part " + llvm::Twine(part + 1) + " of a split model; give the first part");
  }
  const std::optional<std::string> architecture = general.text("general.architecture");
  if (!architecture) throw general.refusal("general.architecture", "is missing");
  json own = under(metadata, *architecture + ".");
  const Fields file(own, *architecture + ".");

  Family family = Family::ofGguf(*architecture);
  family = family.atDepth(file.count(family.keys("num_hidden_layers")).value_or(0));
  family.checkServable(file);
  const int layers = file.layerCount(family.keys("num_hidden_layers"));
  family.addDefaults(own, /*nested=*/false);
  checkMetadataKeys(file, family);
  const StringRef qHeadsKey = family.keys("num_attention_heads")[0];
  const auto qHeads = file.countPerLayer(qHeadsKey, layers);
  if (!qHeads) throw file.refusal(qHeadsKey, "is missing");
  const auto kvHeads =
      file.countPerLayer(family.keys("num_key_value_heads")[0], layers).value_or(*qHeads);
  const std::vector<int> cached = cachedLayers(file, family, *qHeads, kvHeads);
  if (cached.empty()) throw noCache();

  Model model;
  if (general.count("general.file_type", 0) == kFileTypeBf16) model.dtype = FloatType::BF16;
  model.layers.resize(std::max(layers - file.count(kDraftLayers, 0).value_or(0), 0));
  const std::string kinds = kindsOf(file, family, layers);
  const int window = file.count(family.keys("sliding_window"), 0).value_or(0);
  const auto softcap =
      static_cast<float>(file.number(family.keys("attn_logit_softcapping")).value_or(0));
  for (const int index : cached) {
    const auto kind = static_cast<LayerKind>(kinds[index]);
    Attention layer{.qHeads = (*qHeads)[index],
                    .kvHeads = kvHeads[index],
                    .sinks = family.hasSinks(kind),
                    .window = kind == kFull ? 0 : window,
                    .isChunked = kind == kChunked,
                    .softcap = softcap};
    readDims(file, family, kind, layer);
    layer.scale = ggufScaleOf(file, family, layer);
    model.layers[index] = layer;
  }
  if (family.isLatent()) {
    absorbHeads(model, file.requiredCount(kLatentDim), file.requiredCount("rope.dimension_count"));
  }
  return model;
}

}  // namespace kvx::importer
