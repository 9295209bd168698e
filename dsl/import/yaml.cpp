#include "dsl/import/yaml.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FormatVariadic.h>
#include <yaml-cpp/eventhandler.h>

#include <map>
#include <optional>
#include <sstream>
#include <utility>

#include "dsl/import/fields.h"

namespace kvx::importer {
namespace {

using llvm::StringRef;
using YAML::anchor_t;
using YAML::Mark;

constexpr const char* kOpenQuote = "this quote is not closed on its line";

// The text of a quoted value up to its closing quote, if it has one. `rest` starts with the value.
std::optional<StringRef> quotedPart(StringRef rest) {
  const char quote = rest.front();
  for (std::size_t i = 1; i < rest.size(); ++i) {
    if (rest.substr(i).starts_with(quote == '"' ? "\\" : "''")) {
      ++i;
    } else if (rest[i] == quote) {
      return rest.take_front(i);
    }
  }
  return std::nullopt;
}

// Measures a document as if its aliases were written out, before any of it is built.
class LimitChecker : public YAML::EventHandler {
 public:
  LimitChecker(StringRef text, StringRef fileName) : text_(text), fileName_(fileName) {}

  // Where the innermost list or mapping that is still open began.
  [[nodiscard]] Mark innermost() const {
    return open_.empty() ? Mark::null_mark() : open_.back().mark;
  }
  // The opening quote of the latest value, if that ran over several lines.
  [[nodiscard]] const std::optional<Mark>& longQuote() const { return longQuote_; }

  void OnDocumentStart(const Mark& /*mark*/) override { ++documents_; }
  void OnDocumentEnd() override {}
  void OnNull(const Mark& mark, anchor_t anchor) override {
    if (documents_ == 1) add(mark, anchor, {});
  }
  void OnScalar(const Mark& mark, const std::string& tag, anchor_t anchor,
                const std::string& value) override {
    checkTag(mark, tag);
    checkQuotes(mark);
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
    Mark mark;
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

  // yaml-cpp lets a quote that is never closed take the rest of the file.
  void checkQuotes(const Mark& mark) {
    longQuote_.reset();
    const StringRef rest = text_.substr(mark.pos);
    if (!rest.starts_with("\"") && !rest.starts_with("'")) return;
    const std::optional<StringRef> quoted = quotedPart(rest);
    if (!quoted) refuse(mark, kOpenQuote);
    if (quoted->contains('\n')) longQuote_ = mark;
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
    open_.push_back({mark, anchor, before});
  }

  void close() {
    const auto [mark, anchor, before, depth] = open_.back();
    open_.pop_back();
    finish(anchor, {total_.values - before.values, total_.bytes - before.bytes, depth});
  }

  StringRef text_, fileName_;
  std::optional<Mark> longQuote_;
  int documents_ = 0;
  Size total_{.values = 0};
  std::vector<Open> open_;
  std::map<anchor_t, Size> anchors_;
};

Mark markAt(int line, std::size_t column) {
  Mark mark;
  mark.line = line;
  mark.column = static_cast<int>(column);
  return mark;
}

// yaml-cpp says what its parser found. This gives the slip that is the likely cause, and its place.
std::pair<Mark, std::string> explain(const YAML::Exception& error, StringRef text,
                                     const LimitChecker& checker) {
  namespace found = YAML::ErrorMsg;
  if (const auto& quote = checker.longQuote()) return {*quote, kOpenQuote};
  if (error.msg == found::END_OF_SEQ_FLOW || error.msg == found::END_OF_MAP_FLOW) {
    return {checker.innermost(), "this bracket is not closed, or a comma is missing within it"};
  }

  llvm::SmallVector<StringRef> lines;
  text.split(lines, '\n');
  const int number = error.mark.line;
  if (number < 0 || std::cmp_greater_equal(number, lines.size())) return {error.mark, error.msg};
  const StringRef line = lines[number];
  const StringRef indentation = line.take_while(llvm::isSpace);
  if (indentation.contains('\t')) {
    return {markAt(number, indentation.find('\t')),
            "a tab indents this line; YAML takes only spaces"};
  }
  if (StringRef(error.msg).starts_with(found::INVALID_ESCAPE)) {
    return {error.mark, "a backslash in double quotes starts an escape; use single quotes"};
  }
  if (error.msg == found::UNKNOWN_TOKEN) return {error.mark, "this value needs quotes"};
  if (error.msg == found::MAP_VALUE) {
    if (line.take_front(error.mark.column).contains(": ")) {
      return {error.mark, "a value with a colon needs quotes, and each key its own line"};
    }
    // A line that is not `key: value` reads as a value that runs on into this one.
    for (int earlier = number - 1; earlier >= 0; --earlier) {
      const StringRef content = lines[earlier].split('#').first.trim();
      if (content.empty()) continue;
      if (content.contains(": ") || content.ends_with(":") || content.starts_with("-")) break;
      return {markAt(earlier, content.data() - lines[earlier].data()), kNoKeyAndValue};
    }
  } else if (std::cmp_not_equal(error.mark.column, indentation.size()) ||
             (error.msg != found::END_OF_MAP && error.msg != found::END_OF_SEQ)) {
    return {error.mark, error.msg};
  }
  return {markAt(number, indentation.size()), "this line is not indented as those beside it are"};
}

}  // namespace

YAML::Node parseYaml(const std::string& text, llvm::StringRef fileName) {
  if (text.find('\0') != std::string::npos) throw Refusal(fileName + ": is not text");
  LimitChecker checker(text, fileName);
  try {
    std::istringstream stream(text + '\n');  // so that an open quote always reaches the checker
    YAML::Parser parser(stream);
    // A closing `---` is an empty document. After a stray comma, yaml-cpp finds no end of those.
    for (int documents = 0; parser.HandleNextDocument(checker);) {
      if (++documents > 2) throw Refusal(fileName + ": is not one YAML document");
    }
    return YAML::Load(text);
  } catch (const YAML::Exception& error) {
    const auto [mark, cause] = explain(error, text, checker);
    throw Refusal(placeOf(mark, fileName) + ": " + cause);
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
