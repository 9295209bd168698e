// Writes a file so that readers see the old one or the new one, never a part.
#pragma once

#include <filesystem>
#include <string_view>

#include "support/interruption.h"

namespace kvx {

// Lies beside its destination under another name until commit(), and is removed without one. An
// interruption waits until then.
class PendingFile {
 public:
  explicit PendingFile(std::filesystem::path destination);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  // Throws if `destination` could not be written.
  static void probe(const std::filesystem::path& destination) {
    const PendingFile file(destination);
  }

  void write(std::string_view bytes);
  void commit();

 private:
  [[noreturn]] void fail() const;

  DeferredInterruptions deferred_;
  std::filesystem::path destination_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
};

}  // namespace kvx
