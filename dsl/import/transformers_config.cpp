// Hugging Face's config.json, read as transformers reads it.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "dsl/import/family.h"
#include "dsl/import/fields.h"
#include "dsl/import/readers.h"
#include "dsl/limits.h"

namespace kvx::importer {
namespace {

using llvm::StringRef;
using nlohmann::json;

constexpr StringRef kNestingKeys[] = {"text_config", "llm_config", "language_config"};

enum class LayerKind : std::uint8_t { Full, Sliding, Uncached };

void checkNesting(const json& value, int depth) {
  if (!value.is_structured()) return;
  if (depth > kMaxNesting) {
    throw Refusal("nests deeper than the limit of " + llvm::Twine(kMaxNesting));
  }
  for (const json& member : value) checkNesting(member, depth + 1);
}

json parse(std::string text) {
  // Python writes these words, which JSON lacks. An empty list of the same length keeps columns
  // true, and is refused if a key that matters has it.
  for (const StringRef word : {"-Infinity", "Infinity", "NaN"}) {
    for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at)) {
      text.replace(at, word.size(), "[" + std::string(word.size() - 2, ' ') + "]");
    }
  }
  try {
    json root = json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
    if (!root.is_object()) throw Refusal("is JSON, but not an object as a config.json is");
    checkNesting(root, 1);
    return root;
  } catch (const json::exception& error) {
    const StringRef reason = StringRef(error.what()).split("] ").second.split("; last read").first;
    throw Refusal("is neither GGUF nor valid JSON: " + reason.take_front(200));
  }
}

// A nested config is saved without the keys that have their default values.
void addDefaults(json& config, StringRef modelType, bool nested) {
  const auto add = [&](const json& defaults) {
    for (const auto& [key, value] : defaults.items()) config.emplace(key, value);
  };
  const bool gemma3 = modelType == "gemma3" || modelType == "gemma3_text";
  if (gemma3 || modelType == "gemma2") {
    add({{"head_dim", 256}, {"query_pre_attn_scalar", 256}, {"sliding_window", 4096}});
    if (!gemma3) add({{"attn_logit_softcapping", 50}});
    if (nested) {
      add({{"num_hidden_layers", 26}, {"num_attention_heads", 8}, {"num_key_value_heads", 4}});
    }
  }
  if (modelType == "gemma") add({{"head_dim", 256}});
  if (modelType == "qwen3") add({{"head_dim", 128}});
  if (nested && (modelType == "llama" || modelType == "mistral")) {
    add({{"num_hidden_layers", 32}, {"num_attention_heads", 32}, {"hidden_size", 4096}});
    if (modelType == "mistral") add({{"num_key_value_heads", 8}});
  }
}

void checkSupported(const Fields& config, const Family& family) {
  if (config.flag("alibi").value_or(family.alibi)) throw unsupported("ALiBi");
  if (config.flag("is_encoder_decoder") == true) throw unsupported("cross-attention");
  if (config.find("attention_chunk_size")) throw unsupported("chunked attention");
  for (const StringRef key : {"global_head_dim", "swa_head_dim", "swa_num_key_value_heads",
                              "per_layer_config", "block_configs"}) {
    if (config.find(key)) throw unsupported("heads that differ between layers ('" + key + "')");
  }
}

int kvHeadsOf(const Fields& config, int qHeads) {
  if (config.flag("multi_query") == true && config.flag("new_decoder_architecture") != true) {
    return 1;
  }
  if (config.flag("multi_query_attention") == true) {
    return config.requiredCount("multi_query_group_num");
  }
  return config.count({"num_key_value_heads", "num_kv_heads", "n_head_kv"}).value_or(qHeads);
}

LayerKind kindNamed(const Fields& config, StringRef key, const json& entry) {
  const StringRef name = entry.is_string() ? StringRef(entry.get_ref<const std::string&>()) : "";
  if (llvm::is_contained({"full_attention", "attention", "hybrid"}, name)) return LayerKind::Full;
  if (llvm::is_contained({"sliding_attention", "hybrid_sliding"}, name)) return LayerKind::Sliding;
  if (llvm::is_contained({"linear_attention", "mamba", "conv", "moe", "mlp"}, name)) {
    return LayerKind::Uncached;
  }
  throw config.refusal(key, "has '" + name.take_front(kMaxNameLength) +
                                "'; kvx knows full_attention, sliding_attention, and layers "
                                "without a cache, such as linear_attention");
}

std::optional<std::vector<LayerKind>> listedKinds(const Fields& config, int layers) {
  for (const StringRef key : {"layer_types", "layers_block_type"}) {
    const json* list = config.find(key);
    if (!list) continue;
    if (!list->is_array() || std::ssize(*list) != layers) {
      throw config.refusal(key, "must list each of the " + llvm::Twine(layers) + " layers");
    }
    std::vector<LayerKind> kinds;
    for (const json& entry : *list) kinds.push_back(kindNamed(config, key, entry));
    return kinds;
  }
  return std::nullopt;
}

// Each family of hybrid models has its own way to say which layers attend.
std::vector<bool> attendingLayers(const Fields& config, int layers) {
  const auto indices = config.counts({"attn_layer_indices", "full_attn_idxs"});
  const auto pattern = config.text("hybrid_override_pattern");
  const auto period = config.count({"attn_layer_period", "full_attention_interval"});
  const auto offset = config.count("attn_layer_offset", 0);
  std::vector<bool> attends(layers, true);
  for (int i = 0; i < layers; ++i) {
    if (indices) attends[i] = llvm::is_contained(*indices, i);
    if (pattern) attends[i] = StringRef(*pattern).substr(i).starts_with("*");
    if (period) attends[i] = i % *period == offset.value_or(*period - 1);
  }
  return attends;
}

std::vector<LayerKind> impliedKinds(const Fields& config, const Family& family, int layers) {
  // A pattern may also be spelled out, as "LLLG".
  const json* pattern = config.find("sliding_window_pattern");
  const int period = pattern && pattern->is_string()
                         ? static_cast<int>(pattern->get<std::string>().size())
                         : config.count("sliding_window_pattern", 0).value_or(family.windowPeriod);
  const int firstSliding = config.count("max_window_layers", 0).value_or(0);
  const std::vector<bool> attends = attendingLayers(config, layers);
  std::vector<LayerKind> kinds(layers, LayerKind::Uncached);
  for (int i = 0; i < layers; ++i) {
    if (!attends[i]) continue;
    kinds[i] = i < firstSliding || endsPeriod(i, period) ? LayerKind::Full : LayerKind::Sliding;
  }
  return kinds;
}

// Latent attention is cached expanded: each head has its own keys and values.
std::optional<float> readLatentHeads(const Fields& config, Model& model) {
  model.kvHeads = model.qHeads;
  model.headDim =
      config.requiredCount("qk_nope_head_dim") + config.count("qk_rope_head_dim", 0).value_or(0);
  const std::optional<Fields> rope = config.section({"rope_scaling", "rope_parameters"});
  if (!rope) return std::nullopt;
  return latentScale(model.headDim, 0.1 * rope->number("mscale_all_dim").value_or(0),
                     rope->number("factor").value_or(1));
}

// Gives the scale, if it is not the usual one.
std::optional<float> readHeads(const Fields& config, const Family& family, Model& model) {
  model.qHeads = config.requiredCount({"num_attention_heads", "n_head", "num_heads", "n_heads"});
  model.valueDim = config.count("v_head_dim");
  if (config.find("qk_nope_head_dim")) return readLatentHeads(config, model);

  model.kvHeads = kvHeadsOf(config, model.qHeads);
  const auto headDim = config.count({"head_dim", "attention_head_dim", "kv_channels"});
  model.headDim = headDim
                      ? *headDim
                      : splitAmongHeads(config, {"hidden_size", "n_embd", "d_model"}, model.qHeads);
  if (family.scale) return family.scale;
  if (const auto scalar = config.number("query_pre_attn_scalar")) return 1 / std::sqrt(*scalar);
  if (config.flag("scale_attn_weights") == false) return 1;
  return config.number("attention_multiplier");
}

void readLayers(const Fields& config, const Family& family, int layers, std::optional<float> scale,
                Model& model) {
  std::optional<std::vector<LayerKind>> kinds = listedKinds(config, layers);
  if (!kinds) kinds = impliedKinds(config, family, layers);
  const bool windowed = config.flag("use_sliding_window") != false;
  const int window = windowed ? config.count("sliding_window", 0).value_or(0) : 0;
  const auto softcap = static_cast<float>(config.number("attn_logit_softcapping").value_or(0));
  const bool scaleFalls = config.flag("scale_attn_by_inverse_layer_idx") == true;
  // The last layers may read earlier ones' caches.
  const int owners = layers - config.count("num_kv_shared_layers", 0).value_or(0);
  for (int i = 0; i < owners; ++i) {
    const LayerKind kind = (*kinds)[i];
    if (kind == LayerKind::Uncached) continue;
    Attention layer{kind == LayerKind::Sliding ? window : 0, softcap, scale};
    if (scaleFalls) layer.scale = scale.value_or(1 / std::sqrt(model.headDim)) / (i + 1.0);
    model.layers.push_back(layer);
  }
}

}  // namespace

Model readConfig(std::string text) {
  json root = parse(std::move(text));
  const Fields outer(root, "");
  const auto* nesting = std::ranges::find_if(
      kNestingKeys, [&](StringRef key) { return outer.section(key).has_value(); });
  const bool nested = nesting != std::end(kNestingKeys);
  const Fields config = nested ? *outer.section(*nesting) : outer;
  const std::string modelType =
      config.text("model_type").value_or(outer.text("model_type").value_or(""));
  addDefaults(nested ? root[nesting->str()] : root, modelType, nested);

  const Family family = familyOf(modelType);
  checkSupported(config, family);
  Model model{.sinks = family.sinks};
  const int layers = config.layerCount({"num_hidden_layers", "n_layer", "num_layers", "n_layers"});
  if (layers == family.alibiDepth) throw unsupported("ALiBi");
  readLayers(config, family, layers, readHeads(config, family, model), model);
  const Fields::Keys typeKeys{"dtype", "torch_dtype"};
  const std::string type = config.text(typeKeys).value_or(outer.text(typeKeys).value_or(""));
  if (StringRef(type).ends_with("bfloat16")) model.dtype = FloatType::BF16;
  return model;
}

}  // namespace kvx::importer
