#include "dsl/import/settings.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringSet.h>
#include <llvm/Support/FormatVariadic.h>
#include <llvm/Support/JSON.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "dsl/import/fields.h"
#include "dsl/import/yaml.h"

namespace kvx::importer {
namespace {

using Json = nlohmann::ordered_json;
using llvm::StringRef;

constexpr std::size_t kMaxQuotedBytes = 80;

// Quotes make text of anything. Flags and numbers are as Python's YAML has them: `yes`, `1_000`.
Json scalarOf(const YAML::Node& node) {
  if (node.Tag() == "!") return node.Scalar();
  if (bool flag = false; node.Scalar().size() > 1 && YAML::convert<bool>::decode(node, flag)) {
    return flag;
  }
  std::string digits = node.Scalar();
  std::erase(digits, '_');
  constexpr double kLargestWhole = 0x1p53;
  double number = 0;
  if (!YAML::convert<double>::decode(YAML::Node(digits), number)) return node.Scalar();
  const bool isWhole = std::trunc(number) == number && std::abs(number) <= kLargestWhole;
  return isWhole ? Json(static_cast<std::int64_t>(number)) : Json(number);
}

Json toJson(const YAML::Node& node) {
  if (node.IsScalar()) return scalarOf(node);
  Json json = node.IsSequence() ? Json::array() : Json();
  if (node.IsSequence()) {
    for (const YAML::Node& item : node) json.push_back(toJson(item));
  } else if (node.IsMap()) {
    for (const YamlEntry& entry : entriesOf(node)) json[entry.key.Scalar()] = toJson(entry.value);
  }
  return json;
}

std::string show(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::string showAll(const Json& values) { return llvm::join(llvm::map_range(values, show), ", "); }

// Of the user's text, no more than fits a message, and nothing that a terminal would act on.
std::string quote(StringRef text) {
  const std::string quoted = Json(text.take_front(kMaxQuotedBytes).str())
                                 .dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() > kMaxQuotedBytes ? quoted + "..." : quoted;
}

std::string describe(const YAML::Node& node) {
  if (!node.IsScalar()) return node.IsMap() ? "a mapping" : node.IsNull() ? "null" : "a list";
  const bool isText = scalarOf(node).is_string() || node.Scalar().size() > kMaxQuotedBytes;
  return isText ? quote(node.Scalar()) : node.Scalar();
}

std::string expectation(const Json& rule) {
  if (rule.contains("one_of")) return "one of " + showAll(rule["one_of"]);
  if (rule["type"] == "flag") return "true or false";
  if (rule["type"] == "text") return "one line of text";
  return llvm::formatv("{0} from {1} to {2}", rule["type"] == "integer" ? "an integer" : "a number",
                       show(rule["range"][0]), show(rule["range"][1]));
}

bool obeys(const Json& value, const Json& rule) {
  if (rule.contains("one_of")) return std::ranges::count(rule["one_of"], value) > 0;
  if (rule["type"] == "flag") return value.is_boolean();
  if (rule["type"] == "text") {
    const std::string text = value.is_string() ? value.get<std::string>() : "";
    const auto isControl = [](unsigned char byte) { return byte < ' '; };
    return !text.empty() && llvm::json::isUTF8(text) && llvm::none_of(text, isControl);
  }
  const bool hasType = rule["type"] == "integer" ? value.is_number_integer() : value.is_number();
  return hasType && value >= rule["range"][0] && value <= rule["range"][1];
}

Json typed(const Json& value, const Json& rule) {
  return rule["type"] == "number" ? Json(value.get<double>()) : value;
}

class Reader {
 public:
  Reader(StringRef fileName, StringRef table) : fileName_(fileName) {
    const Json sections = toJson(parseYaml(table.str(), "the table of keys"));
    for (const auto& [section, keys] : sections.items()) {
      sections_.push_back(section);
      for (const auto& [key, rule] : keys.items()) {
        const std::string name = llvm::join_items(".", section, key);
        rules_[name] = rule;
        settings_.values[name] = typed(rule["shipped"], rule);
      }
    }
  }

  Settings read(const YAML::Node& document) {
    if (!document.IsNull() && !document.IsMap()) {
      refuse(document, "the file", "a mapping of sections such as " + sections_.front());
    }
    readMapping(document, "");
    for (const auto& [name, rule] : rules_.items()) {
      if (const auto reason = whyIdle(rule)) {
        settings_.idle[name] = *reason;
      } else if (rule.contains("nearest")) {
        takeNearest(name, rule["nearest"]);
      }
    }
    return std::move(settings_);
  }

 private:
  [[noreturn]] void refuse(const YAML::Node& node, StringRef name, StringRef wanted) const {
    const StringRef text = node.Scalar();
    const bool hasComma =
        text.contains(',') && text.find_first_not_of("0123456789,.-") == text.npos;
    throw Refusal(llvm::formatv("{0}: {1} is {2}, but must be {3}{4}",
                                placeOf(node.Mark(), fileName_), name, describe(node), wanted,
                                hasComma ? ", with no comma" : ""));
  }

  // YAML reads `bits:4` and `bits = 4` as one word.
  void refuseJoinedKeyAndValue(const YAML::Node& node) const {
    if (node.Tag() != "?" || node.Scalar().find_first_of(":=") == std::string::npos) return;
    throw Refusal(placeOf(node.Mark(), fileName_) + ": " + kNoKeyAndValue);
  }

  void warn(const YAML::Node& node, const llvm::Twine& message) {
    settings_.warnings.push_back((placeOf(node.Mark(), fileName_) + ": " + message).str());
  }

  // The document, or with a `prefix` one of its sections.
  void readMapping(const YAML::Node& mapping, const std::string& prefix) {
    llvm::StringSet<> seen;
    const std::vector<YamlEntry> entries = entriesOf(mapping);
    std::vector<const YamlEntry*> counting;
    for (const YamlEntry& entry : llvm::reverse(entries)) {
      if (seen.insert(entry.key.Scalar()).second) {
        counting.push_back(&entry);
      } else if (!entry.isMerged) {
        warn(entry.key, quote(prefix + entry.key.Scalar()) + " is ignored, as it is given again");
      }
    }
    for (const YamlEntry* entry : llvm::reverse(counting)) {
      const std::string name = prefix + entry->key.Scalar();
      const YAML::Node& value = entry->value;
      if (prefix.empty() ? !llvm::is_contained(sections_, name) : !rules_.contains(name)) {
        if (value.IsNull()) refuseJoinedKeyAndValue(entry->key);
        warn(entry->key, quote(name) + " is unknown and has no effect" + likelyMeaning(name));
      } else if (value.IsNull()) {
        continue;
      } else if (!prefix.empty()) {
        settings_.values[name] = readValue(value, name, rules_[name]);
      } else if (value.IsMap()) {
        readMapping(value, name + ".");
      } else {
        refuseJoinedKeyAndValue(value);
        refuse(value, name, "a mapping of keys");
      }
    }
  }

  [[nodiscard]] Json readValue(const YAML::Node& node, const std::string& name,
                               const Json& rule) const {
    const auto readOne = [&](const YAML::Node& item, const std::string& what) {
      if (!item.IsScalar() || !obeys(scalarOf(item), rule)) refuse(item, what, expectation(rule));
      return typed(scalarOf(item), rule);
    };
    if (!rule.contains("list")) return readOne(node, name);
    if (!node.IsSequence()) refuse(node, name, "a list, each item " + expectation(rule));
    Json items = Json::array();
    for (const YAML::Node& item : node) items.push_back(readOne(item, "an item of " + name));
    return items;
  }

  // The known name that is fewest edits away, or that holds this one; in any section.
  [[nodiscard]] std::string likelyMeaning(StringRef name) const {
    if (name.size() > kMaxQuotedBytes) return "";
    const auto lastPart = [](StringRef whole) { return whole.substr(whole.rfind('.') + 1); };
    const StringRef given = lastPart(name);
    const unsigned tolerated = std::max<unsigned>(given.size() / 3, 2);
    std::string best;
    std::pair<unsigned, unsigned> least{tolerated + 1, 0};
    const auto consider = [&](StringRef known) {
      const StringRef key = lastPart(known);
      std::pair edits{key.edit_distance_insensitive(given, true, tolerated), 0U};
      const bool overlaps = key.contains_insensitive(given) || given.contains_insensitive(key);
      if (overlaps && given.size() > 3) edits.first = std::min(edits.first, tolerated);
      if (edits.first > tolerated) return;
      edits.second = known.edit_distance_insensitive(name);
      if (edits < least) std::tie(least, best) = std::pair{edits, known.str()};
    };
    if (!name.contains('.')) llvm::for_each(sections_, consider);
    for (const auto& [known, rule] : rules_.items()) consider(known);
    if (best.empty()) return "";
    const auto [section, key] = StringRef(best).split('.');
    if (best == name) return llvm::formatv("; did you mean {0}, under {1}?", key, section);
    return "; did you mean " + best + "?";
  }

  [[nodiscard]] std::optional<std::string> whyIdle(const Json& rule) const {
    if (rule.contains("idle")) return show(rule["idle"]);
    if (const std::string leader = rule.value("follows", ""); settings_.idle.contains(leader)) {
      return show(settings_.idle[leader]);
    }
    for (const Json& condition : rule.value("idle_if", Json::array())) {
      std::vector<std::string> holding;
      for (const auto& [name, value] : condition.items()) {
        if (settings_.values.at(name) == value) holding.push_back(name + " is " + show(value));
      }
      if (holding.size() == condition.size()) return llvm::join(holding, " and ");
    }
    return std::nullopt;
  }

  void takeNearest(const std::string& name, const Json& choices) {
    Json& value = settings_.values[name];
    const Json& nearest = *std::ranges::min_element(choices, {}, [&](const Json& choice) {
      return std::abs(choice.get<double>() - value.get<double>());
    });
    if (nearest == value) return;
    settings_.warnings.push_back(
        llvm::formatv("{0}: {1} is {2}, and counts as {3}, the nearest of {4}", fileName_, name,
                      show(value), show(nearest), showAll(choices)));
    value = nearest;
  }

  StringRef fileName_;
  std::vector<std::string> sections_;
  Json rules_ = Json::object();
  Settings settings_;
};

}  // namespace

Settings readSettings(const std::string& text, StringRef fileName, StringRef table) {
  return Reader(fileName, table).read(parseYaml(text, fileName));
}

}  // namespace kvx::importer
