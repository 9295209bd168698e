#include "dsl/text_file.h"

#include <llvm/Support/ConvertUTF.h>

#include <cerrno>
#include <cstring>
#include <fstream>

namespace kvx {

llvm::Expected<std::string> readTextFile(llvm::StringRef path, std::size_t maxBytes) {
  std::string bytes(maxBytes + 1, '\0');
  std::ifstream file(path.str(), std::ios::binary);
  file.read(bytes.data(), std::ssize(bytes));
  if (!file && !file.eof()) return fileError(path, std::strerror(errno));
  bytes.resize(file.gcount());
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

}  // namespace kvx
