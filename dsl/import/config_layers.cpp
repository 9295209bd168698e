// Which of a config's layers attend, and which of those have a window or chunks.
#include "dsl/import/config_layers.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <cstdint>
#include <utility>

namespace kvx::importer {
namespace {

using llvm::StringRef;
using nlohmann::json;

class LayerReader {
 public:
  LayerReader(const Fields& config, const Family& family, int layers)
      : config_(config), family_(family), layers_(layers) {}

  std::string kinds(bool windowed) const {
    const Fields::Keys listKeys = family_.keys("layer_types");
    if (const std::optional<StringRef> key = config_.keyAmong(listKeys)) {
      std::string kinds = listed(*key, *config_.list(*key));
      if (family_.forcesLastLayer()) kinds.back() = kFull;
      if (!windowed && StringRef(kinds).contains(kSliding)) {
        throw config_.refusal(*key, "has sliding layers, but the file gives them no window");
      }
      return kinds;
    }
    std::string kinds = implied();
    if (StringRef(kinds).contains(kUnstated)) throw config_.refusal(listKeys[0], "is missing");
    if (!windowed) std::ranges::replace(kinds, kSliding, kFull);
    // The family's code does not read this list, so it may only repeat what that code does.
    if (const json* list = config_.list("layer_types");
        list && listed("layer_types", *list) != kinds) {
      throw family_.notUnderstood(config_, "layer_types");
    }
    return kinds;
  }

 private:
  void checkLength(StringRef key, std::size_t length) const {
    if (std::cmp_equal(length, layers_)) return;
    throw config_.refusal(key, "must list each of the " + llvm::Twine(layers_) + " layers");
  }

  std::string listed(StringRef key, const json& words) const {
    checkLength(key, words.size());
    std::string kinds;
    for (const json& entry : words) {
      const std::string word = entry.is_string() ? entry.get<std::string>() : "";
      const std::optional<LayerKind> kind = layerKindNamed(word);
      if (!kind) {
        throw config_.refusal(
            key, "has '" + printable(word) +
                     "'; kvx knows full_attention, sliding_attention, chunked_attention, "
                     "and layers without a cache, such as linear_attention");
      }
      kinds.push_back(*kind);
    }
    return kinds;
  }

  // GPT-Neo's [[["global", "local"], 12]].
  std::string fromRuns(const json& runs) const {
    json words = json::array();
    for (const json& run : runs) {
      if (!run.is_array() || run.size() != 2 || !run[0].is_array() || run[0].empty() ||
          !run[1].is_number_unsigned()) {
        throw config_.refusal("attention_types", "must list pairs of layer types and a count");
      }
      for (auto left = run[1].get<std::uint64_t>(); left > 0 && std::ssize(words) <= layers_;
           --left) {
        words.insert(words.end(), run[0].begin(), run[0].end());
      }
    }
    return listed("attention_types", words);
  }

  // EXAONE's "LLLG".
  std::string fromLetters(StringRef key, StringRef letters) const {
    if (letters.empty() || letters.find_first_not_of("LG") != StringRef::npos) {
      throw family_.notUnderstood(config_, key);
    }
    std::string kinds;
    for (int i = 0; i < layers_; ++i) {
      kinds.push_back(letters[i % letters.size()] == 'L' ? kSliding : kFull);
    }
    return kinds;
  }

  std::string repeatedPattern() const {
    if (const json* runs = config_.list(family_.keys("attention_types"))) return fromRuns(*runs);
    const Fields::Keys periodKeys = family_.keys("sliding_window_pattern");
    if (const auto key = config_.keyAmong(periodKeys); key && config_.find(*key)->is_string()) {
      return fromLetters(*key, config_.text(*key).value());
    }
    return family_.layerKinds(layers_, config_.count(periodKeys, 0));
  }

  std::string implied() const {
    std::string kinds = repeatedPattern();
    limitSliding(kinds);
    placeAttention(kinds);
    return kinds;
  }

  void limitSliding(std::string& kinds) const {
    const int first = config_.count(family_.keys("first_sliding_layer"), 0).value_or(0);
    const int end = config_.count(family_.keys("sliding_layer_end"), 0).value_or(layers_);
    followFlags("full_layer_flags", kFull, kSliding, kinds);
    followFlags("local_layer_flags", family_.hasLayersOf(kChunked) ? kChunked : kSliding, kFull,
                kinds);
    for (int i = 0; i < layers_; ++i) {
      if (i < first || i >= end) kinds[i] = kFull;
    }
  }

  // An empty list stands for the family's own pattern.
  void followFlags(StringRef setting, LayerKind set, LayerKind clear, std::string& kinds) const {
    const Fields::Keys keys = family_.keys(setting);
    const auto flags = config_.counts(keys);
    if (!flags || flags->empty()) return;
    if (std::ssize(*flags) < layers_) checkLength(keys[0], flags->size());
    for (int i = 0; i < layers_; ++i) kinds[i] = (*flags)[i] != 0 ? set : clear;
  }

  // Each family of hybrid models has its own way to say which layers attend.
  void placeAttention(std::string& kinds) const {
    const auto indices = config_.counts(family_.keys("attention_layers"));
    const auto numbers = config_.counts(family_.keys("attention_layers_from_1"));
    const auto marks = config_.text(family_.keys("hybrid_override_pattern"));
    const auto period = config_.count(family_.keys("attention_period"));
    const int offset = config_.count(family_.keys("attention_offset"), 0).value_or(0);
    const json* blocks = config_.list(family_.keys("block_types"));
    if (marks) checkLength("hybrid_override_pattern", marks->size());
    for (int i = 0; i < layers_; ++i) {
      const auto attendsIf = [&](bool attends) { kinds[i] = attends ? kFull : kUncached; };
      if (indices) attendsIf(llvm::is_contained(*indices, i));
      if (numbers) attendsIf(llvm::is_contained(*numbers, i + 1));
      if (marks) attendsIf((*marks)[i] == '*');
      if (period) attendsIf(i % *period == offset);
      if (blocks && (blocks->empty() || (*blocks)[i % blocks->size()] != "attention")) {
        kinds[i] = kUncached;
      }
    }
  }

  const Fields& config_;
  const Family& family_;
  int layers_;
};

}  // namespace

int layerCountOf(const Fields& config, const Family& family) {
  const Fields::Keys keys = family.keys("num_hidden_layers");
  // Nemotron-H may give only the list.
  if (!config.keyAmong(keys) && !family.keys("hybrid_override_pattern").empty()) {
    const json* list = config.list(family.keys("layer_types"));
    if (list && !list->empty()) return checkLayerCount(list->size());
  }
  return config.layerCount(keys);
}

int windowOf(const Fields& config, const Family& family) {
  if (config.flag(family.keys("use_sliding_window")) == false) return 0;
  if (const auto window = config.count(family.keys("sliding_window"), 0)) return *window;
  // ModernBERT counts the tokens on both sides.
  return config.count(family.keys("local_attention"), 0).value_or(0) / 2;
}

std::string layerKindsOf(const Fields& config, const Family& family, int layers) {
  std::string kinds = LayerReader(config, family, layers).kinds(windowOf(config, family) > 0);
  if (!config.count(family.keys("attention_chunk_size"))) {
    if (family.keys("attention_chunk_size").empty() && StringRef(kinds).contains(kChunked)) {
      throw family.notUnderstood(config, "layer_types");
    }
    std::ranges::replace(kinds, kChunked, kFull);
  }
  if (StringRef(kinds).contains(kIndexed)) {
    throw unsupported("sparse attention, to the tokens that an indexer selects");
  }
  // The last layers may read earlier ones' caches.
  const int sharing = config.count(family.keys("num_kv_shared_layers"), 0).value_or(0);
  std::fill(kinds.end() - std::min(sharing, layers), kinds.end(), kUncached);
  return kinds;
}

}  // namespace kvx::importer
