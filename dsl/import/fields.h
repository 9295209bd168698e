// Typed access to a model's metadata. Within the importers an error is an exception, which
// importModel turns into a value.
#pragma once

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/ADT/Twine.h>

#include <cstddef>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace kvx::importer {

struct Refusal : std::runtime_error {
  explicit Refusal(const llvm::Twine& message) : std::runtime_error(message.str()) {}
};

// An object with this key stands for Infinity or NaN, as in transformers' files.
inline constexpr char kNonFiniteKey[] = "__float__";

// The start of a file's text, fit for a message.
std::string printable(llvm::StringRef text);

// Gives `layers` back if it is within the limit.
int checkLayerCount(std::size_t layers);

// A null counts as absent. The object must outlive this.
class Fields {
 public:
  // The spellings of one key, the commonest first.
  struct Keys : llvm::SmallVector<llvm::StringRef, 4> {
    Keys() = default;
    Keys(const char* key) : SmallVector{key} {}
    Keys(llvm::StringRef key) : SmallVector{key} {}
    Keys(std::initializer_list<llvm::StringRef> keys) : SmallVector(keys) {}
  };

  // `prefix` goes before keys in messages.
  Fields(const nlohmann::json& object, std::string prefix)
      : object_(&object), prefix_(std::move(prefix)) {}

  const nlohmann::json& object() const { return *object_; }
  const nlohmann::json* find(llvm::StringRef key) const;
  // The first that the object has.
  std::optional<llvm::StringRef> keyAmong(const Keys& keys) const;
  // Refuses two spellings with different values.
  void checkAgree(const Keys& keys) const;
  const nlohmann::json* list(const Keys& keys) const;
  std::optional<Fields> section(const Keys& keys) const;
  std::optional<std::string> text(const Keys& keys) const;
  std::optional<bool> flag(const Keys& keys) const;
  std::optional<double> number(const Keys& keys) const;
  std::optional<int> count(const Keys& keys, int least = 1) const;
  int requiredCount(const Keys& keys) const;
  int layerCount(const Keys& keys) const;
  // Booleans count as 0 and 1.
  std::optional<std::vector<int>> counts(const Keys& keys) const;
  // From one count for all layers, or a list with one for each.
  std::optional<std::vector<int>> countPerLayer(llvm::StringRef key, int layers) const;

  // "'KEY' is VALUE", for a key that the object has.
  std::string setting(llvm::StringRef key) const;
  // "'KEY' PROBLEM".
  Refusal refusal(llvm::StringRef key, const llvm::Twine& problem) const;

 private:
  struct Entry {
    llvm::StringRef key;
    const nlohmann::json* value;
  };

  std::optional<Entry> first(const Keys& keys) const;
  template <class T>
  std::optional<T> get(const Keys& keys, bool (nlohmann::json::*is)() const,
                       const char* kind) const;
  int asCount(Entry entry, int least) const;

  const nlohmann::json* object_;
  std::string prefix_;
};

}  // namespace kvx::importer
