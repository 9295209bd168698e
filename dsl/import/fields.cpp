#include "dsl/import/fields.h"

#include <cmath>
#include <limits>

#include "dsl/limits.h"

namespace kvx::importer {
namespace {

using nlohmann::json;

std::string describe(const json& value) {
  if (value.is_array()) return "a list";
  if (value.is_object()) return "an object";
  return value.is_string() ? "text" : value.dump();
}

}  // namespace

Refusal Fields::refusal(llvm::StringRef key, const llvm::Twine& problem) const {
  return Refusal("'" + prefix_ + key + "' " + problem);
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
  return get<double>(keys, &json::is_number, "a number");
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

int Fields::layerCount(const Keys& keys) const {
  const int layers = requiredCount(keys);
  if (layers <= kLayerCount.most) return layers;
  throw Refusal("the model has " + llvm::Twine(layers) + " layers, and the limit is " +
                llvm::Twine(kLayerCount.most));
}

std::optional<std::vector<int>> Fields::counts(const Keys& keys) const {
  const std::optional<Entry> entry = first(keys);
  if (!entry) return std::nullopt;
  if (!entry->value->is_array()) {
    throw refusal(entry->key, "must be a list, not " + describe(*entry->value));
  }
  std::vector<int> list;
  for (const json& item : *entry->value) {
    list.push_back(item.is_boolean() ? static_cast<int>(item.get<bool>())
                                     : asCount({entry->key, &item}, 0));
  }
  return list;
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
