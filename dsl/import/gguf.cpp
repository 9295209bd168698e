// A GGUF file's metadata, read as llama.cpp reads it.
#include <cmath>

#include "dsl/import/family.h"
#include "dsl/import/fields.h"
#include "dsl/import/readers.h"

namespace kvx::importer {
namespace {

using llvm::StringRef;
using nlohmann::json;

constexpr int kFileTypeBf16 = 32;

// The members whose keys start with `prefix`, without it.
json under(const json& metadata, StringRef prefix) {
  json members = json::object();
  for (const auto& [name, value] : metadata.items()) {
    if (StringRef key = name; key.consume_front(prefix)) members[key.str()] = value;
  }
  return members;
}

// Recurrent layers have no KV heads, and the last layers may share a cache or only draft tokens.
std::vector<int> cachedLayers(const Fields& file, const std::vector<int>& qHeads,
                              const std::vector<int>& kvHeads) {
  const int owners = static_cast<int>(qHeads.size()) -
                     file.count("attention.shared_kv_layers", 0).value_or(0) -
                     file.count("nextn_predict_layers", 0).value_or(0);
  const int interval = file.count("full_attention_interval").value_or(1);
  std::vector<int> cached;
  for (int i = 0; i < owners; ++i) {
    if (qHeads[i] == 0 || kvHeads[i] == 0 || !endsPeriod(i, interval)) continue;
    cached.push_back(i);
    if (qHeads[i] != qHeads[cached.front()] || kvHeads[i] != kvHeads[cached.front()]) {
      throw unsupported("head counts that differ between layers");
    }
  }
  return cached;
}

void readDims(const Fields& file, Model& model) {
  const auto headDim = file.count({"attention.key_length_mla", "attention.key_length"});
  model.headDim = headDim ? *headDim : splitAmongHeads(file, "embedding_length", model.qHeads);
  model.valueDim = file.count({"attention.value_length_mla", "attention.value_length"});
  if (file.count("attention.key_length_swa").value_or(model.headDim) != model.headDim) {
    throw unsupported("head dims that differ between layers");
  }
  // Latent attention is cached expanded: each head has its own keys and values.
  if (file.find("attention.kv_lora_rank")) model.kvHeads = model.qHeads;
}

std::optional<float> scaleOf(const Fields& file, StringRef architecture, int layers,
                             const Model& model) {
  if (const double scale = file.number("attention.scale").value_or(0); scale != 0) return scale;
  if (const auto multiplier = file.number("rope.scaling.yarn_log_multiplier");
      multiplier && file.find("attention.kv_lora_rank")) {
    return latentScale(model.headDim, *multiplier, file.number("rope.scaling.factor").value_or(1));
  }
  // The files of the 27B Gemmas do not give their scale, and are known by their depth.
  if ((architecture == "gemma2" && layers == 46) || (architecture == "gemma3" && layers == 62)) {
    return 1 / std::sqrt(splitAmongHeads(file, "embedding_length", model.qHeads));
  }
  return familyOf(architecture).scale;
}

std::vector<int> windowsOf(const Fields& file, const Family& family, int layers) {
  constexpr StringRef kPattern = "attention.sliding_window_pattern";
  std::vector<int> windows(layers, file.count("attention.sliding_window", 0).value_or(0));
  if (const json* pattern = file.find(kPattern); pattern && pattern->is_array()) {
    const std::vector<int> slides = file.countPerLayer(kPattern, layers).value();
    for (int i = 0; i < layers; ++i) windows[i] = slides[i] != 0 ? windows[i] : 0;
  } else {
    const int period = file.count(kPattern, 0).value_or(family.windowPeriod);
    const int phase = family.periodStartsFull ? period - 1 : 0;
    for (int i = 0; i < layers; ++i) windows[i] = endsPeriod(i + phase, period) ? 0 : windows[i];
  }
  return windows;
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
  const json own = under(metadata, *architecture + ".");
  const Fields file(own, *architecture + ".");

  const Family family = familyOf(*architecture);
  const int layers = file.layerCount("block_count");
  if (family.alibi || layers == family.alibiDepth || file.number("attention.max_alibi_bias") > 0) {
    throw unsupported("ALiBi");
  }
  if (*architecture == "llama4") throw unsupported("chunked attention");
  if (file.find("attention.relative_buckets_count")) throw unsupported("relative position biases");
  if (!file.flag("attention.causal").value_or(true)) throw unsupported("bidirectional attention");
  const auto qHeads = file.countPerLayer("attention.head_count", layers);
  if (!qHeads) throw file.refusal("attention.head_count", "is missing");
  const auto kvHeads = file.countPerLayer("attention.head_count_kv", layers).value_or(*qHeads);
  const std::vector<int> cached = cachedLayers(file, *qHeads, kvHeads);
  if (cached.empty()) return {};

  Model model{.qHeads = (*qHeads)[cached[0]], .kvHeads = kvHeads[cached[0]], .sinks = family.sinks};
  readDims(file, model);
  if (general.count("general.file_type", 0) == kFileTypeBf16) model.dtype = FloatType::BF16;
  const std::vector<int> windows = windowsOf(file, family, layers);
  const auto softcap = static_cast<float>(file.number("attn_logit_softcapping").value_or(0));
  const std::optional<float> scale = scaleOf(file, *architecture, layers, model);
  for (const int layer : cached) model.layers.push_back({windows[layer], softcap, scale});
  return model;
}

}  // namespace kvx::importer
