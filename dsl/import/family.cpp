#include "dsl/import/family.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/ADT/StringSet.h>

#include <algorithm>
#include <cmath>

#include "dsl/dialect/limits.h"
#include "dsl/shipped.h"

namespace kvx::importer {
namespace {

using llvm::StringRef;
using nlohmann::json;

const json& table() {
  static const json kTable =
      json::parse(shippedFamilies().front().text, nullptr, /*allow_exceptions=*/true,
                  /*ignore_comments=*/true);
  return kTable;
}

// Null, which iterates as empty, if it is absent.
const json& member(const json& object, StringRef key) {
  static const json kAbsent;
  const auto found = object.find(std::string_view(key));
  return found == object.end() ? kAbsent : *found;
}

StringRef textOf(const json& value) { return value.get_ref<const std::string&>(); }

json amended(json row, const json& amendments) {
  if (!amendments.is_null()) row.update(amendments, /*merge_objects=*/true);
  return row;
}

json withBases(const json& row) {
  const json& bases = table().at("bases");
  return amended(row.contains("like") ? withBases(bases.at(row.at("like"))) : bases.at("any"), row);
}

json base(const char* name) { return withBases(table().at("bases").at(name)); }

std::string lettersAndDigits(StringRef name) {
  std::string kept = name.lower();
  std::erase_if(kept, [](char c) { return !llvm::isAlnum(c); });
  return kept;
}

struct Index {
  llvm::StringMap<const json*> byModelType, byArchitecture;

  Index() {
    for (const auto& [name, row] : table().at("families").items()) {
      json types = row.value("also", json::array());
      types.push_back(name);
      for (const json& type : types) {
        byModelType[textOf(type)] = &row;
        if (row.contains("gguf")) byArchitecture.try_emplace(lettersAndDigits(textOf(type)), &row);
      }
      for (const json& own : member(row, "gguf")) {
        byArchitecture[lettersAndDigits(textOf(own))] = &row;
      }
    }
  }
};

const Index& rows() {
  static const Index kIndex;
  return kIndex;
}

bool hasPartFrom(const json& parts, StringRef key) {
  return llvm::any_of(parts, [&](const json& part) { return key.contains(textOf(part)); });
}

bool isSet(const json& value) { return !value.empty() && value != false && value != 0; }

// A pattern has one layer that is unlike the others, at one of its ends.
std::string stretched(StringRef pattern, int period) {
  const bool endsWithIt = pattern.size() < 3 || pattern[0] == pattern[1];
  const char usual = endsWithIt ? pattern.front() : pattern.back();
  if (period == 0) return {usual};
  const std::string others(period - 1, usual);
  // Where the file alone gives a period, a full layer ends it.
  if (pattern.size() == 1) return others + static_cast<char>(kFull);
  return endsWithIt ? others + pattern.back() : pattern.front() + others;
}

}  // namespace

Family Family::ofConfig(StringRef modelType) {
  const json* row = rows().byModelType.lookup(modelType);
  return {row ? withBases(*row) : base("unknown"), table().at("config"), modelType, row != nullptr};
}

Family Family::unnamed() { return {base("unnamed"), table().at("config"), "", false}; }

Family Family::ofGguf(StringRef architecture) {
  const json& format = table().at("gguf");
  const json* found = rows().byArchitecture.lookup(lettersAndDigits(architecture));
  json row = withBases(found ? *found : json::object());
  row.erase("ignores");
  row["reads"] = json::object();
  row["spells"] = format.at("spells");
  return {amended(row, member(row, "in_gguf")), format, architecture, found != nullptr};
}

void Family::checkServable(const Fields& file) const {
  if (!row_.value("cache", true)) throw noCache();
  if (!row_.contains("refuse")) return;
  const StringRef feature = textOf(row_.at("refuse"));
  for (const json& key : member(row_, "shown_by")) {
    if (file.find(textOf(key))) throw unsupported(feature + " (" + file.setting(textOf(key)) + ")");
  }
  throw unsupported(feature);
}

Family Family::atDepth(int layers) const {
  Family family = *this;
  family.row_ = amended(row_, member(member(row_, "at_depth"), std::to_string(layers)));
  return family;
}

Family Family::withoutLatentAttention() const {
  Family family = *this;
  family.row_ = amended(row_, member(row_, "without_mla"));
  return family;
}

Fields::Keys Family::keys(StringRef setting) const {
  Fields::Keys keys;
  const json& spellings = member(member(row_, "spells"), setting);
  for (const json& key : spellings) keys.push_back(textOf(key));
  if (spellings.is_null() && row_.at("reads").contains(setting.str())) keys.push_back(setting);
  return keys;
}

void Family::addDefaults(json& file, bool nested) const {
  const auto add = [&](StringRef setting, const json& value) {
    const Fields::Keys spellings = keys(setting);
    const auto isGiven = [&](StringRef key) { return file.contains(key.str()); };
    if (!spellings.empty() && llvm::none_of(spellings, isGiven)) file[spellings[0].str()] = value;
  };
  if (nested && row_.contains("size")) {
    add("num_hidden_layers", row_.at("size").at(0));
    add("num_attention_heads", row_.at("size").at(1));
    add("hidden_size", row_.at("size").at(2));
  }
  for (const auto& [setting, value] : row_.at("reads").items()) {
    if (value == "?") {
      (void)Fields(file, "").requiredCount(keys(setting));
    } else if (!value.is_null()) {
      add(setting, value);
    }
  }
}

void Family::checkRefusedKeys(const Fields& file) const {
  for (const auto& [entry, feature] : format_->at("refused").items()) {
    const auto [key, part] = StringRef(entry).split('=');
    const json* value = file.find(key);
    if (!value || !isSet(*value) || !keys(key).empty()) continue;
    if (!part.empty() && !(value->is_string() && textOf(*value).contains(part))) continue;
    throw unsupported(textOf(feature) + " (" + file.setting(key) + ")");
  }
}

void Family::checkKeys(const Fields& file, const Fields::Keys& alsoRead) const {
  checkRefusedKeys(file);
  llvm::StringSet<> understood;
  understood.insert_range(alsoRead);
  for (const auto& entry : format_->at("refused").items()) understood.insert(entry.key());
  for (const json& synonyms : member(*format_, "synonyms")) {
    for (const json& key : synonyms) understood.insert(textOf(key));
  }
  for (const char* section : {"reads", "spells"}) {
    for (const auto& entry : member(row_, section).items()) file.checkAgree(keys(entry.key()));
  }
  for (const auto& [key, value] : file.object().items()) {
    if (value.empty() || understood.contains(key)) continue;
    if (bearsOnAttention(StringRef(key).lower()) && !reads(key)) throw notUnderstood(file, key);
  }
}

void Family::checkSynonyms(const Fields& file, const json& imported) const {
  for (const auto& [fact, synonyms] : format_->at("synonyms").items()) {
    for (const json& synonym : synonyms) {
      const StringRef key = textOf(synonym);
      const json* value = file.find(key);
      if (value && *value != imported.at(fact) && bearsOnAttention(key) && !reads(key)) {
        throw notUnderstood(file, key);
      }
    }
  }
}

bool Family::reads(StringRef key) const {
  for (const char* section : {"reads", "spells"}) {
    for (const auto& entry : member(row_, section).items()) {
      if (llvm::is_contained(keys(entry.key()), key)) return true;
    }
  }
  return false;
}

bool Family::bearsOnAttention(StringRef key) const {
  const auto has = [&](const char* parts) { return hasPartFrom(format_->at(parts), key); };
  const auto isKey = [&](const json& exception) {
    StringRef text = textOf(exception);
    return text.consume_back("*") ? key.starts_with(text) : key == text;
  };
  if (!has("attention") && (known_ || !has("unusual"))) return false;
  if (hasPartFrom(member(row_, "ignores"), key)) return false;
  if (llvm::any_of(format_->at("exceptions"), isKey)) return false;
  return has("decisive") || (has("scale") && has("attention")) || !has("harmless");
}

Refusal Family::notUnderstood(const Fields& file, StringRef key) const {
  const std::string name = "'" + printable(name_) + "'";
  std::string family = known_ ? name : name + ", a family that it does not know";
  if (name_.empty()) family = "a config with no 'model_type'";
  return Refusal(file.setting(key) +
                 ", and kvx does not understand what that does to attention in " + family +
                 "; in place of --model, give the geometry with --layers, --q-heads, --kv-heads, "
                 "--head-dim, --value-dim, --sliding-window, --attention-chunk, --scale, --softcap "
                 "and --sinks");
}

std::string Family::layerKinds(int layers, std::optional<int> period) const {
  std::string pattern = row_.at("layers");
  if (period) {
    pattern = stretched(pattern == "?" ? "S" : pattern, std::min(*period, kLayerCount.most + 1));
  }
  std::string kinds = row_.value("first", "");
  while (std::ssize(kinds) < layers) kinds += pattern[kinds.size() % pattern.size()];
  kinds.resize(layers);
  if (row_.contains("last")) kinds.back() = textOf(row_.at("last")).front();
  return kinds;
}

bool Family::hasLayersOf(LayerKind kind) const { return textOf(row_.at("layers")).contains(kind); }

bool Family::hasSinks(LayerKind kind) const {
  const json& sinks = member(row_, "sinks");
  return sinks == true || (sinks.is_string() && textOf(sinks).contains(kind));
}

std::optional<float> Family::scale(const Fields& file, int qHeads, int headDim) const {
  if (row_.value("scale_by_width", false)) {
    return 1 / std::sqrt(splitAmongHeads(file, keys("hidden_size"), qHeads));
  }
  if (!row_.contains("scale")) return std::nullopt;
  return row_.at("scale").get<double>() * std::pow(headDim, row_.value("scale_power", 0.0));
}

bool hasBidirectionalPrefix(StringRef modelType) {
  return llvm::any_of(table().at("config").at("bidirectional_prefix"),
                      [&](const json& type) { return textOf(type) == modelType; });
}

std::optional<LayerKind> layerKindNamed(StringRef word) {
  for (const auto& [letter, words] : table().at("layer_kinds").items()) {
    const auto isWord = [&](const json& entry) { return textOf(entry) == word; };
    if (llvm::any_of(words, isWord)) return static_cast<LayerKind>(letter.front());
  }
  return std::nullopt;
}

int splitAmongHeads(const Fields& fields, const Fields::Keys& widthKeys, int heads) {
  const int width = fields.requiredCount(widthKeys);
  if (width % heads == 0) return width / heads;
  throw Refusal("no head dim is given, and the model's width, " + llvm::Twine(width) +
                ", is not a multiple of its " + llvm::Twine(heads) + " heads");
}

void absorbHeads(Model& model, int latentDim, int positionalDim) {
  model.isLatent = true;
  for (std::optional<Attention>& layer : model.layers) {
    if (!layer) continue;
    layer->scale = layer->scale.value_or(1 / std::sqrt(layer->headDim));
    layer->kvHeads = 1;
    layer->headDim = positionalDim;
    layer->valueDim = latentDim;
  }
}

float latentScale(int headDim, double yarnLogMultiplier, double yarnFactor) {
  const double gain = yarnFactor > 1 ? 1 + yarnLogMultiplier * std::log(yarnFactor) : 1;
  return static_cast<float>(gain * gain / std::sqrt(headDim));
}

Refusal unsupported(const llvm::Twine& feature) {
  return Refusal("the model uses " + feature + ", which kvx does not support");
}

Refusal noCache() { return Refusal("no layer of the model has a KV cache"); }

}  // namespace kvx::importer
