#include "dsl/text_file.h"

#include <llvm/Support/ConvertUTF.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>

namespace kvx {
namespace {

using llvm::StringRef;

// The length of the comment or string that `rest` starts with, or 0.
std::size_t opaqueLength(StringRef rest) {
  if (rest.starts_with("//")) return std::min(rest.find_first_of("\r\n"), rest.size());
  if (!rest.starts_with("\"")) return 0;
  std::size_t end = 1;
  while (end < rest.size() && rest[end] != '"') end += rest[end] == '\\' ? 2 : 1;
  return std::min(end + 1, rest.size());
}

}  // namespace

llvm::Expected<std::string> readTextFile(llvm::StringRef path, std::size_t maxBytes) {
  std::string bytes;
  std::ifstream file(path.str(), std::ios::binary);
  for (std::array<char, 1 << 16> chunk{}; file && bytes.size() <= maxBytes;) {
    file.read(chunk.data(), chunk.size());
    bytes.append(chunk.data(), file.gcount());
  }
  if (!file && !file.eof()) return fileError(path, std::strerror(errno));
  if (bytes.size() > maxBytes) {
    return fileError(path, "is larger than the limit of " + llvm::Twine(maxBytes >> 20) + " MiB");
  }

  llvm::StringRef text = bytes;
  const llvm::ArrayRef<char> raw(text.data(), text.size());
  if (std::string converted; llvm::hasUTF16ByteOrderMark(raw) && raw.size() % 2 == 0 &&
                             llvm::convertUTF16ToUTF8String(raw, converted)) {
    return converted;
  }
  text.consume_front("\xEF\xBB\xBF");
  return text.str();
}

llvm::Error checkMlirNesting(StringRef text, StringRef fileName, int maxDepth) {
  int depth = 0;
  for (StringRef rest = text; !rest.empty();) {
    const auto refuse = [&](const llvm::Twine& message) {
      const StringRef before = text.drop_back(rest.size());
      const std::size_t column = before.size() - (before.rfind('\n') + 1) + 1;
      return llvm::createStringError(fileName + ":" + llvm::Twine(before.count('\n') + 1) + ":" +
                                     llvm::Twine(column) + ": " + message);
    };
    const char next = rest.front();
    if (StringRef("([{<").contains(next) && ++depth > maxDepth) {
      return refuse("brackets nest deeper than the limit of " + llvm::Twine(maxDepth));
    }
    if (StringRef(")]}>").contains(next) && depth > 0) --depth;
    if (depth == 0 && (next == '#' || next == '!')) {
      return refuse("kvx takes no aliases, and comments start with //");
    }
    if ((rest.starts_with("affine_map") || rest.starts_with("affine_set")) &&
        !(rest.data() > text.data() && StringRef("%@_").contains(rest.data()[-1]))) {
      return refuse("kvx takes no affine expressions");
    }
    rest =
        rest.drop_front(rest.starts_with("->") ? 2 : std::max<std::size_t>(opaqueLength(rest), 1));
  }
  return llvm::Error::success();
}

llvm::Expected<std::string> readMlirFile(llvm::StringRef path) {
  constexpr std::size_t kMaxBytes = std::size_t{64} << 20;
  constexpr int kMaxDepth = 128;
  llvm::Expected<std::string> text = readTextFile(path, kMaxBytes);
  if (!text) return text;
  if (llvm::Error error = checkMlirNesting(*text, path, kMaxDepth)) return error;
  return text;
}

}  // namespace kvx
