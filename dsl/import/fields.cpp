#include "dsl/import/fields.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "dsl/dialect/limits.h"

namespace kvx::importer {
namespace {

using nlohmann::json;

bool isNonFinite(const json& value) {
  return value.contains(kNonFiniteKey) && value.at(kNonFiniteKey).is_string();
}

std::string describe(const json& value) {
  if (value.is_array()) return "a list";
  if (isNonFinite(value)) {
    const json line = value.value("line", json());
    return printable(value.at(kNonFiniteKey).get<std::string>()) +
           (line.is_number() ? " (line " + line.dump() + ")" : "");
  }
  // GGUF holds these as numbers, which JSON would print as null.
  if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    return std::isnan(value.get<double>()) ? "NaN" : "Infinity";
  }
  if (value.is_object()) return "an object";
  return value.is_string() ? "text" : value.dump();
}

}  // namespace

std::string printable(llvm::StringRef text) {
  std::string start = text.take_front(kMaxNameLength).str();
  std::ranges::replace_if(start, [](char c) { return !llvm::isPrint(c); }, '?');
  return start;
}

int checkLayerCount(std::size_t layers) {
  if (std::cmp_less_equal(layers, kLayerCount.most)) return static_cast<int>(layers);
  throw Refusal("the model has " + llvm::Twine(layers) + " layers, and the limit is " +
                llvm::Twine(kLayerCount.most));
}

std::string Fields::setting(llvm::StringRef key) const {
  const json& value = object_->at(key.str());
  const json& shown = value.is_array() && value.size() == 1 ? value.front() : value;
  return "'" + printable(prefix_) + printable(key) + "' is " +
         (shown.is_string() ? "'" + printable(shown.get<std::string>()) + "'" : describe(value));
}

Refusal Fields::refusal(llvm::StringRef key, const llvm::Twine& problem) const {
  return Refusal("'" + printable(prefix_) + printable(key) + "' " + problem);
}

const json* Fields::find(llvm::StringRef key) const {
  const auto found = object_->find(key.str());
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

std::optional<Fields::Entry> Fields::first(const Keys& keys) const {
  for (const llvm::StringRef key : keys) {
    if (const json* value = find(key)) return Entry{key, value};
  }
  return std::nullopt;
}

std::optional<llvm::StringRef> Fields::keyAmong(const Keys& keys) const {
  const std::optional<Entry> entry = first(keys);
  return entry ? std::optional(entry->key) : std::nullopt;
}

void Fields::checkAgree(const Keys& keys) const {
  const std::optional<Entry> entry = first(keys);
  if (!entry || !entry->value->is_number()) return;
  for (const llvm::StringRef key : keys) {
    const json* value = key == entry->key ? nullptr : find(key);
    if (value && *value != *entry->value) {
      throw Refusal(setting(entry->key) + ", but " + setting(key));
    }
  }
}

const json* Fields::list(const Keys& keys) const {
  const std::optional<Entry> entry = first(keys);
  if (!entry) return nullptr;
  if (entry->value->is_array()) return entry->value;
  throw refusal(entry->key, "must be a list, not " + describe(*entry->value));
}

template <class T>
std::optional<T> Fields::get(const Keys& keys, bool (json::*is)() const, const char* kind) const {
  const std::optional<Entry> entry = first(keys);
  if (!entry) return std::nullopt;
  if ((entry->value->*is)()) return entry->value->get<T>();
  throw refusal(entry->key, "must be " + llvm::Twine(kind) + ", not " + describe(*entry->value));
}

std::optional<Fields> Fields::section(const Keys& keys) const {
  const std::optional<Entry> entry = first(keys);
  if (!entry) return std::nullopt;
  if (entry->value->is_object()) return Fields(*entry->value, prefix_ + entry->key.str() + ".");
  throw refusal(entry->key, "must be an object, not " + describe(*entry->value));
}

std::optional<std::string> Fields::text(const Keys& keys) const {
  return get<std::string>(keys, &json::is_string, "text");
}

std::optional<bool> Fields::flag(const Keys& keys) const {
  return get<bool>(keys, &json::is_boolean, "true or false");
}

std::optional<double> Fields::number(const Keys& keys) const {
  const std::optional<double> found = get<double>(keys, &json::is_number, "a number");
  if (found && !std::isfinite(*found)) throw Refusal(setting(keyAmong(keys).value()));
  return found;
}

int Fields::asCount(Entry entry, int least) const {
  constexpr int kMost = std::numeric_limits<int>::max() / 2;  // so that two can be added
  if (entry.value->is_number()) {
    const auto number = entry.value->get<double>();
    if (number >= least && number <= kMost && number == std::floor(number)) {
      return static_cast<int>(number);
    }
  }
  throw refusal(entry.key, "must be a whole number from " + llvm::Twine(least) + " to " +
                               llvm::Twine(kMost) + ", not " + describe(*entry.value));
}

std::optional<int> Fields::count(const Keys& keys, int least) const {
  const std::optional<Entry> entry = first(keys);
  return entry ? std::optional(asCount(*entry, least)) : std::nullopt;
}

int Fields::requiredCount(const Keys& keys) const {
  if (const std::optional<int> found = count(keys)) return *found;
  throw refusal(keys.front(), "is missing");
}

int Fields::layerCount(const Keys& keys) const { return checkLayerCount(requiredCount(keys)); }

std::optional<std::vector<int>> Fields::counts(const Keys& keys) const {
  const json* items = list(keys);
  if (!items) return std::nullopt;
  const llvm::StringRef key = keyAmong(keys).value();
  std::vector<int> numbers;
  for (const json& item : *items) {
    numbers.push_back(item.is_boolean() ? static_cast<int>(item.get<bool>())
                                        : asCount({key, &item}, 0));
  }
  return numbers;
}

std::optional<std::vector<int>> Fields::countPerLayer(llvm::StringRef key, int layers) const {
  const json* value = find(key);
  if (!value) return std::nullopt;
  if (!value->is_array()) return std::vector<int>(layers, asCount({key, value}, 0));
  if (std::ssize(*value) == layers) return counts(key);
  throw refusal(
      key, "has " + llvm::Twine(value->size()) + " entries for " + llvm::Twine(layers) + " layers");
}

}  // namespace kvx::importer
