#include "dsl/import/config_heads.h"

#include <llvm/ADT/STLExtras.h>

namespace kvx::importer {
namespace {

using llvm::StringRef;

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

Attention headsOfKind(const Fields& config, const Family& family, LayerKind kind, Attention heads) {
  const auto take = [&](StringRef setting, int& field) {
    field = config.count(family.keys(setting)).value_or(field);
  };
  heads.sinks = config.flag(family.keys(kind == kSliding ? "sliding_sinks" : "full_sinks"))
                    .value_or(family.hasSinks(kind));
  if (kind == kSliding) {
    // A count that is too large to multiply is refused later in any case.
    if (heads.kvHeads <= heads.qHeads) heads.kvHeads *= family.slidingKvHeadsFactor();
    take("sliding_q_heads", heads.qHeads);
    take("sliding_kv_heads", heads.kvHeads);
    take("sliding_head_dim", heads.headDim);
    if (const auto dim = config.count(family.keys("sliding_v_head_dim"))) heads.valueDim = dim;
  } else if (!config.object().contains("per_layer_config")) {
    take("global_head_dim", heads.headDim);
    if (config.flag(family.keys("attention_k_eq_v")) == true) {
      take("num_global_key_value_heads", heads.kvHeads);
    }
  }
  return heads;
}

// transformers saves what differs in a layer under the layer's number.
void followLayerConfigs(const Fields& sections, const Family& family,
                        std::vector<Attention>& layers) {
  for (const auto& entry : sections.object().items()) {
    const StringRef number = entry.key();
    std::size_t index = 0;
    if (number.getAsInteger(10, index) || index >= layers.size()) {
      throw sections.refusal(number, "is no layer's number");
    }
    const std::optional<Fields> own = sections.section(number);
    if (!own) continue;
    for (const auto& setting : own->object().items()) {
      if (setting.key() != "head_dim" && setting.key() != "num_key_value_heads") {
        throw family.notUnderstood(*own, setting.key());
      }
    }
    Attention& layer = layers[index];
    layer.headDim = own->count("head_dim").value_or(layer.headDim);
    layer.kvHeads = own->count("num_key_value_heads").value_or(layer.kvHeads);
  }
}

}  // namespace

Attention usualHeadsOf(const Fields& config, const Family& family) {
  Attention heads{.qHeads = config.requiredCount(family.keys("num_attention_heads")),
                  .sinks = family.hasSinks(kFull)};
  const auto countOrSplit = [&](StringRef setting) {
    const std::optional<int> given = config.count(family.keys(setting));
    return given ? *given : splitAmongHeads(config, family.keys("hidden_size"), heads.qHeads);
  };
  if (family.isLatent()) {
    // The expanded form, from which the scale follows.
    heads.kvHeads = heads.qHeads;
    heads.headDim = config.requiredCount("qk_nope_head_dim") +
                    config.count(family.keys("qk_rope_head_dim"), 0).value_or(0);
    heads.valueDim = countOrSplit("v_head_dim");
    return heads;
  }
  heads.kvHeads = kvHeadsOf(config, family, heads.qHeads);
  heads.headDim = countOrSplit("head_dim");
  heads.valueDim = config.count(family.keys("v_head_dim"));
  return heads;
}

std::vector<Attention> headsByLayer(const Fields& config, const Family& family,
                                    const Attention& usual, StringRef kinds) {
  std::vector<Attention> layers;
  layers.reserve(kinds.size());
  for (const char kind : kinds) {
    layers.push_back(headsOfKind(config, family, static_cast<LayerKind>(kind), usual));
  }
  if (const auto key = config.keyAmong(family.keys("num_attention_heads_per_layer"))) {
    const auto counts = config.countPerLayer(*key, static_cast<int>(kinds.size())).value();
    if (llvm::is_contained(counts, 0)) throw config.refusal(*key, "has a layer with no heads");
    for (const auto [layer, count] : llvm::zip_equal(layers, counts)) layer.qHeads = count;
  }
  if (const auto sections = config.section(family.keys("per_layer_config"))) {
    followLayerConfigs(*sections, family, layers);
  }
  return layers;
}

}  // namespace kvx::importer
