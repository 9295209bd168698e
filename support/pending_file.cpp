#include "support/pending_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <format>
#include <random>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace kvx {

PendingFile::PendingFile(std::filesystem::path destination) : destination_(std::move(destination)) {
  // Renaming would replace a link, a device or a pipe itself.
  if (exists(destination_)) {
    if (!is_regular_file(destination_)) {
      throw std::runtime_error(std::format("{} is not a regular file", destination_.string()));
    }
    destination_ = canonical(destination_);
  }
  temporary_ = std::format("{}.{:08x}.tmp", destination_.string(), std::random_device()());
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail();
}

PendingFile::~PendingFile() {
  close(descriptor_);
  unlink(temporary_.c_str());
}

void PendingFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0) fail();
    bytes.remove_prefix(written);
  }
}

void PendingFile::commit() {
  if (fsync(descriptor_) != 0 || std::rename(temporary_.c_str(), destination_.c_str()) != 0) fail();
}

void PendingFile::fail() const {
  const int cause = errno;
  throw std::system_error(cause, std::generic_category(), "cannot write " + destination_.string());
}

}  // namespace kvx
