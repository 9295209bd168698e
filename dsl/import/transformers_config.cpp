// Hugging Face's config.json, read as transformers reads it.
#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <cmath>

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

int kvHeadsOf(const Fields& config, const Family& family, int qHeads) {
  if (config.flag(family.keys("multi_query")) == true &&
      config.flag(family.keys("new_decoder_architecture")) != true) {
    return 1;
  }
  if (config.flag(family.keys("multi_query_attention")) == true) {
    return config.requiredCount("multi_query_group_num");
  }
  return config.count(family.keys("num_key_value_heads")).value_or(qHeads);
}

int queryHeadsOf(const Fields& config, const Family& family) {
  const auto byLayer = config.counts(family.keys("num_attention_heads_per_layer"));
  const int heads = config.requiredCount(family.keys("num_attention_heads"));
  if (byLayer && std::ranges::count(*byLayer, heads) != std::ssize(*byLayer)) {
    throw unsupported("heads that differ between layers ('num_attention_heads_per_layer')");
  }
  return heads;
}

void readHeads(const Fields& config, const Family& family, Model& model) {
  model.qHeads = queryHeadsOf(config, family);
  const auto countOrSplit = [&](StringRef setting) {
    const std::optional<int> given = config.count(family.keys(setting));
    return given ? *given : splitAmongHeads(config, family.keys("hidden_size"), model.qHeads);
  };
  if (family.isLatent()) {
    // Latent attention is cached expanded: each head has its own keys and values.
    model.kvHeads = model.qHeads;
    model.headDim = config.requiredCount("qk_nope_head_dim") +
                    config.count(family.keys("qk_rope_head_dim"), 0).value_or(0);
    model.valueDim = countOrSplit("v_head_dim");
    return;
  }
  model.kvHeads = kvHeadsOf(config, family, model.qHeads);
  model.headDim = countOrSplit("head_dim");
  model.valueDim = config.count(family.keys("v_head_dim"));
}

// Absent if it is the usual one.
std::optional<float> scaleOf(const Fields& config, const Family& family, const Model& model) {
  if (const auto own = family.scale(config, model.qHeads, model.headDim)) return own;
  if (const auto rope = config.section(family.keys("rope_scaling"));
      rope && rope->text({"rope_type", "type"}).value_or("default") != "default") {
    return latentScale(model.headDim, 0.1 * rope->number("mscale_all_dim").value_or(0),
                       rope->number("factor").value_or(1));
  }
  if (const auto scalar = config.number(family.keys("query_pre_attn_scalar"))) {
    return 1 / std::sqrt(*scalar);
  }
  if (config.flag(family.keys("scale_attn_weights")) == false) return 1;
  return config.number(family.keys("attention_multiplier"));
}

void readLayers(const Fields& config, const Family& family, StringRef kinds, Model& model) {
  const int window = windowOf(config, family);
  const auto softcap =
      static_cast<float>(config.number(family.keys("attn_logit_softcapping")).value_or(0));
  const std::optional<float> scale = scaleOf(config, family, model);
  const bool scaleFalls = config.flag(family.keys("scale_attn_by_inverse_layer_idx")) == true;
  for (const auto [index, kind] : llvm::enumerate(kinds)) {
    if (kind == kUncached) continue;
    Attention layer{kind == kSliding ? window : 0, softcap, scale};
    if (scaleFalls) {
      layer.scale = scale.value_or(1 / std::sqrt(model.headDim)) / static_cast<double>(index + 1);
    }
    model.layers.insert(model.layers.end(), family.attentionsPerLayer(), layer);
  }
  checkLayerCount(model.layers.size());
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
  // Only some versions of transformers save this key.
  if (hasBidirectionalPrefix(outerType)) object.erase("use_bidirectional_attention");
  if (nested && outer.flag("is_encoder_decoder") == true) throw unsupported("cross-attention");
  flattenAttentionSections(object);
  family.addDefaults(object, nested);
  checkKeys(config, family);
  const int layers = layerCountOf(config, family);

  Model model{.sinks = family.hasSinks()};
  const std::string kinds = cachedLayerKinds(config, family, layers);
  readHeads(config, family, model);
  family.checkSynonyms(config, {{"q_heads", model.qHeads},
                                {"kv_heads", model.kvHeads},
                                {"head_dim", model.headDim},
                                {"value_dim", model.valueDim.value_or(model.headDim)},
                                {"sinks", model.sinks},
                                {"latent", family.isLatent()},
                                {"causal", true}});
  readLayers(config, family, kinds, model);
  const Fields::Keys typeKeys{"dtype", "torch_dtype"};
  const std::string type = config.text(typeKeys).value_or(outer.text(typeKeys).value_or(""));
  if (StringRef(type).ends_with("bfloat16")) model.dtype = FloatType::BF16;
  return model;
}

}  // namespace kvx::importer
