#include "dsl/text_file.h"

#include <llvm/Support/ConvertUTF.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>

namespace kvx {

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

llvm::Expected<std::string> readMlirFile(llvm::StringRef path) {
  constexpr std::size_t kMaxBytes = std::size_t{64} << 20;
  constexpr int kMaxDepth = 128;  // MLIR's parser recurses without a limit
  llvm::Expected<std::string> text = readTextFile(path, kMaxBytes);
  if (!text) return text;
  int depth = 0;
  for (const char next : *text) {
    if (llvm::StringRef(")]}>").contains(next)) depth = std::max(depth - 1, 0);
    if (llvm::StringRef("([{<").contains(next) && ++depth > kMaxDepth) {
      return fileError(path, "brackets nest deeper than the limit of " + llvm::Twine(kMaxDepth));
    }
  }
  return text;
}

}  // namespace kvx
