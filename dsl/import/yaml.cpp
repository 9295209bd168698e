#include "dsl/import/yaml.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/FormatVariadic.h>
#include <yaml-cpp/eventhandler.h>

#include <map>
#include <sstream>

#include "dsl/import/fields.h"

namespace kvx::importer {
namespace {

using YAML::anchor_t;
using YAML::Mark;

// Measures a document as if its aliases were written out, before any of it is built.
class LimitChecker : public YAML::EventHandler {
 public:
  explicit LimitChecker(llvm::StringRef fileName) : fileName_(fileName) {}

  void OnDocumentStart(const Mark& /*mark*/) override { ++documents_; }
  void OnDocumentEnd() override {}
  void OnNull(const Mark& mark, anchor_t anchor) override {
    if (documents_ == 1) add(mark, anchor, {});
  }
  void OnScalar(const Mark& mark, const std::string& tag, anchor_t anchor,
                const std::string& value) override {
    checkTag(mark, tag);
    add(mark, anchor, {.bytes = value.size()});
  }
  void OnAlias(const Mark& mark, anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) refuse(mark, "an alias stands inside its own anchor");
    add(mark, YAML::NullAnchor, found->second);
  }
  void OnSequenceStart(const Mark& mark, const std::string& tag, anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(mark, tag, anchor);
  }
  void OnMapStart(const Mark& mark, const std::string& tag, anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(mark, tag, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Size {
    std::size_t values = 1, bytes = 0, depth = 0;
  };
  struct Open {
    anchor_t anchor;
    Size before;  // the total when it began
    std::size_t depth = 1;
  };

  [[noreturn]] void refuse(const Mark& mark, const llvm::Twine& problem) const {
    throw Refusal(placeOf(mark, fileName_) + ": " + problem);
  }

  // yaml-cpp gives plain values the tag "?", and quoted ones "!".
  void checkTag(const Mark& mark, const std::string& tag) const {
    if (tag != "?" && tag != "!") refuse(mark, "tags such as !!python/object are not read");
  }

  void add(const Mark& mark, anchor_t anchor, const Size& size) {
    if (documents_ > 1) refuse(mark, "a second document begins here; the file may have one");
    total_.values += size.values;
    total_.bytes += size.bytes;
    if (total_.values > kMaxYamlValues || total_.bytes > kMaxYamlBytes) {
      refuse(mark, llvm::formatv("with its aliases written out, the file passes the limit of {0} "
                                 "values or {1} MiB",
                                 kMaxYamlValues, kMaxYamlBytes >> 20));
    }
    if (open_.size() + size.depth > kMaxYamlDepth) {
      refuse(mark, "values nest deeper than the limit of " + llvm::Twine(kMaxYamlDepth));
    }
    finish(anchor, size);
  }

  void finish(anchor_t anchor, const Size& size) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = size;
    if (!open_.empty()) open_.back().depth = std::max(open_.back().depth, size.depth + 1);
  }

  void open(const Mark& mark, const std::string& tag, anchor_t anchor) {
    checkTag(mark, tag);
    const Size before = total_;
    add(mark, YAML::NullAnchor, {.depth = 1});
    open_.push_back({anchor, before});
  }

  void close() {
    const auto [anchor, before, depth] = open_.back();
    open_.pop_back();
    finish(anchor, {total_.values - before.values, total_.bytes - before.bytes, depth});
  }

  llvm::StringRef fileName_;
  int documents_ = 0;
  Size total_{.values = 0};
  std::vector<Open> open_;
  std::map<anchor_t, Size> anchors_;
};

}  // namespace

YAML::Node parseYaml(const std::string& text, llvm::StringRef fileName) {
  if (text.find('\0') != std::string::npos) throw Refusal(fileName + ": is not text");
  try {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    LimitChecker checker(fileName);
    // A closing `---` is an empty document. After a stray comma, yaml-cpp finds no end of those.
    for (int documents = 0; parser.HandleNextDocument(checker);) {
      if (++documents > 2) throw Refusal(fileName + ": is not one YAML document");
    }
    return YAML::Load(text);
  } catch (const YAML::Exception& error) {
    throw Refusal(placeOf(error.mark, fileName) + ": " + error.msg);
  }
}

std::string placeOf(const Mark& mark, llvm::StringRef fileName) {
  if (mark.is_null()) return fileName.str();
  return llvm::formatv("{0}:{1}:{2}", fileName, mark.line + 1, mark.column + 1);
}

std::vector<YamlEntry> entriesOf(const YAML::Node& mapping) {
  std::vector<YamlEntry> entries;
  const auto isMerge = [](const auto& pair) {
    return pair.first.Scalar() == "<<" && (pair.second.IsMap() || pair.second.IsSequence());
  };
  for (const auto& pair : mapping) {
    if (!isMerge(pair)) continue;
    const YAML::Node& value = pair.second;
    const auto sources = value.IsMap() ? std::vector{value} : value.as<std::vector<YAML::Node>>();
    for (const YAML::Node& source : llvm::reverse(sources)) {
      if (!source.IsMap()) {
        entries.push_back({pair.first, source});
        continue;
      }
      for (const YamlEntry& entry : entriesOf(source)) {
        entries.push_back({entry.key, entry.value, true});
      }
    }
  }
  for (const auto& pair : mapping) {
    if (!isMerge(pair)) entries.push_back({pair.first, pair.second});
  }
  return entries;
}

}  // namespace kvx::importer
