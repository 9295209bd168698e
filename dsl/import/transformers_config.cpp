// Hugging Face's config.json, read as transformers reads it.
#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <cmath>

#include "dsl/import/config_heads.h"
#include "dsl/import/config_layers.h"
#include "dsl/import/family.h"
#include "dsl/import/fields.h"
#include "dsl/import/readers.h"

namespace kvx::importer {
namespace {

using llvm::StringRef;
using nlohmann::json;

constexpr StringRef kNestingKeys[] = {"text_config", "llm_config", "language_config"};
constexpr StringRef kAttentionSections[] = {"attn_config", "linear_attn_config"};

// Their members become keys such as "attn_config.kv_n_heads", so that each is read or refused.
void flattenAttentionSections(json& config) {
  for (const StringRef name : kAttentionSections) {
    const auto found = config.find(name.str());
    if (found == config.end() || !found->is_object()) continue;
    const json section = std::move(*found);
    config.erase(found);
    for (const auto& [key, value] : section.items()) config[name.str() + "." + key] = value;
  }
}

Family familyOf(const Fields& config, const Fields& outer) {
  const std::string type =
      config.text("model_type").value_or(outer.text("model_type").value_or(""));
  const Fields& naming = config.find("architectures") ? config : outer;
  const json* classes = naming.list("architectures");
  if (type.empty() && !classes) return Family::unnamed();
  Family family = Family::ofConfig(type);
  const auto generates = [](const json& name) {
    const StringRef text = name.is_string() ? name.get_ref<const std::string&>() : StringRef();
    return text.contains("CausalLM") || text.contains("LMHead") || text.contains("Generation");
  };
  // Only its class tells an unknown encoder from a decoder.
  if (!family.isKnown() && classes && !classes->empty() && llvm::none_of(*classes, generates)) {
    throw family.notUnderstood(naming, "architectures");
  }
  return family;
}

void checkKeys(const Fields& config, const Family& family) {
  const Fields::Keys causalKeys = family.keys("is_causal");
  if (config.flag(causalKeys) == false) {
    throw unsupported("bidirectional attention (" + config.setting(causalKeys[0]) + ")");
  }
  Fields::Keys alsoRead{"layer_types"};
  // Files that descend from Qwen2's keep its keys, with the sliding window switched off.
  const bool switchedOff =
      family.keys("sliding_window").empty() && config.flag("use_sliding_window") == false;
  if (switchedOff) alsoRead.push_back("sliding_window");
  // A sliding window that is switched on and not stated has a size that only the model's code
  // knows.
  const bool sizeUnstated = config.flag("use_sliding_window") == true &&
                            family.keys("sliding_window").empty() &&
                            !config.object().contains("sliding_window");
  if (windowOf(config, family) == 0 && !sizeUnstated) {
    alsoRead.append({"use_sliding_window", "max_window_layers"});
  }
  family.checkKeys(config, alsoRead);
}

// Absent if it is the usual one.
std::optional<float> scaleOf(const Fields& config, const Family& family, const Attention& layer) {
  if (const auto own = family.scale(config, layer.qHeads, layer.headDim)) return own;
  if (const auto rope = config.section(family.keys("rope_scaling"));
      rope && rope->text({"rope_type", "type"}).value_or("default") != "default") {
    return latentScale(layer.headDim, 0.1 * rope->number("mscale_all_dim").value_or(0),
                       rope->number("factor").value_or(1));
  }
  if (const auto scalar = config.number(family.keys("query_pre_attn_scalar"))) {
    return 1 / std::sqrt(*scalar);
  }
  if (config.flag(family.keys("scale_attn_weights")) == false) return 1;
  return config.number(family.keys("attention_multiplier"));
}

std::vector<std::optional<Attention>> readLayers(const Fields& config, const Family& family,
                                                 const Attention& usual, StringRef kinds) {
  const int window = windowOf(config, family);
  const int chunk = config.count(family.keys("attention_chunk_size")).value_or(0);
  const auto softcap =
      static_cast<float>(config.number(family.keys("attn_logit_softcapping")).value_or(0));
  const bool scaleFalls = config.flag(family.keys("scale_attn_by_inverse_layer_idx")) == true;
  std::vector<Attention> heads = headsByLayer(config, family, usual, kinds);
  std::vector<std::optional<Attention>> layers;
  for (const auto [index, kind, layer] : llvm::enumerate(kinds, heads)) {
    layer.isChunked = kind == kChunked;
    layer.window = kind == kSliding ? window : layer.isChunked ? chunk : 0;
    layer.softcap = softcap;
    layer.scale = scaleOf(config, family, layer);
    if (scaleFalls) {
      layer.scale =
          layer.scale.value_or(1 / std::sqrt(layer.headDim)) / static_cast<double>(index + 1);
    }
    layers.insert(layers.end(), family.attentionsPerLayer(),
                  kind == kUncached ? std::nullopt : std::optional(layer));
  }
  checkLayerCount(layers.size());
  return layers;
}

}  // namespace

Model readConfig(StringRef text) {
  json root = readConfigJson(text);
  if (root.contains(kStatedModelKey)) return readStatedModel(root);
  const Fields outer(root, "");
  const auto* nesting = std::ranges::find_if(
      kNestingKeys, [&](StringRef key) { return outer.section(key).has_value(); });
  const bool nested = nesting != std::end(kNestingKeys);
  json& object = nested ? root[nesting->str()] : root;
  const Fields config = nested ? *outer.section(*nesting) : outer;

  Family family = familyOf(config, outer);
  family = family.atDepth(config.count(family.keys("num_hidden_layers")).value_or(0));
  if (config.flag("use_mla") == false) family = family.withoutLatentAttention();
  family.checkServable(config);
  const std::string outerType = outer.text("model_type").value_or("");
  Family::ofConfig(outerType).checkServable(outer);
  // These attend both ways only within a first prompt, or within an image.
  const char* bothWays = "use_bidirectional_attention";
  if (hasBidirectionalPrefix(outerType) || object.value(bothWays, json()) == "vision") {
    object.erase(bothWays);
  }
  if (nested && outer.flag("is_encoder_decoder") == true) throw unsupported("cross-attention");
  flattenAttentionSections(object);
  family.addDefaults(object, nested);
  checkKeys(config, family);
  const int layers = layerCountOf(config, family);

  const std::string kinds = layerKindsOf(config, family, layers);
  const Attention usual = usualHeadsOf(config, family);
  family.checkSynonyms(config, {{"q_heads", usual.qHeads},
                                {"kv_heads", usual.kvHeads},
                                {"head_dim", usual.headDim},
                                {"value_dim", usual.valueChannels()},
                                {"sinks", usual.sinks},
                                {"latent", family.isLatent()},
                                {"causal", true}});
  Model model{.layers = readLayers(config, family, usual, kinds)};
  if (family.isLatent()) {
    absorbHeads(model, config.requiredCount("kv_lora_rank"),
                config.requiredCount(family.keys("qk_rope_head_dim")));
  }
  const Fields::Keys typeKeys{"dtype", "torch_dtype"};
  const std::string type = config.text(typeKeys).value_or(outer.text(typeKeys).value_or(""));
  if (StringRef(type).ends_with("bfloat16")) model.dtype = FloatType::BF16;
  return model;
}

}  // namespace kvx::importer
