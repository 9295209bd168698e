#include "runtime/library/shared_object.h"

#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>
#include <system_error>

#include "abi/checksum.h"
#include "runtime/error.h"

namespace kvx::runtime {
namespace {

constexpr std::size_t kMaxBytes = std::size_t{1} << 30;

class File {
 public:
  File(int descriptor, const std::string& action) : descriptor_(descriptor) {
    if (descriptor < 0 || fstat(descriptor, &status_) != 0) {
      const int cause = errno;
      fail(cause == ENOENT ? KVX_NOT_FOUND : KVX_INVALID_ARGUMENT, "cannot ", action, ": ",
           std::generic_category().message(cause));
    }
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(descriptor_); }

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] const struct stat& status() const { return status_; }

 private:
  int descriptor_;
  struct stat status_{};
};

// Read-only, for as long as this lives.
class Mapping {
 public:
  Mapping(const File& file, std::size_t bytes)
      : bytes_(bytes), data_(mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file.descriptor(), 0)) {
    if (data_ == MAP_FAILED) throw std::bad_alloc();
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(data_, bytes_); }

  [[nodiscard]] std::string_view bytes() const { return {static_cast<char*>(data_), bytes_}; }

 private:
  std::size_t bytes_;
  void* data_;
};

void requireLibrary(bool isOne, const std::string& name) {
  require(isOne, name,
          " is not a library, or is damaged; give the folder that kvx-gen wrote, or the .so in it");
}

// dlopen trusts a file, and dies when it touches what is missing or damaged.
void checkElf(std::string_view library, const std::string& name) {
  ElfW(Ehdr) header{};
  std::memcpy(&header, library.data(), sizeof header);
  requireLibrary(std::memcmp(header.e_ident, ELFMAG, SELFMAG) == 0, name);
  if (header.e_phentsize != sizeof(ElfW(Phdr))) {
    fail(KVX_INCOMPATIBLE, name, " is not a shared library for this kind of machine");
  }
  const auto inside = [&](std::uint64_t offset, std::uint64_t bytes) {
    return offset <= library.size() && bytes <= library.size() - offset;
  };
  bool whole = inside(header.e_shoff, std::uint64_t{header.e_shnum} * header.e_shentsize) &&
               inside(header.e_phoff, std::uint64_t{header.e_phnum} * header.e_phentsize);
  for (std::size_t i = 0; whole && i < header.e_phnum; ++i) {
    const ElfW(Phdr) segment = segmentOf(library, header, i);
    whole = inside(segment.p_offset, segment.p_filesz);
  }
  require(whole, name, " is truncated");

  if (const auto at = findChecksum(library)) {
    const std::uint64_t computed = computeChecksum(library, *at);
    require(std::memcmp(&computed, library.data() + *at, sizeof computed) == 0, name,
            " is damaged: it does not match its checksum; generate it again");
  }
}

// dlopen returns whatever it once loaded under the same name, and descriptors are reused. So the
// name also spells out the inode's bits, in separators that do not change where it leads.
std::string uniqueName(const File& file) {
  std::string name = "/proc/self/fd/";
  for (auto bits = file.status().st_ino; bits != 0; bits >>= 1) name += bits & 1 ? "./" : "/";
  return name + std::to_string(file.descriptor());
}

}  // namespace

SharedObject loadSharedObject(const std::filesystem::path& path) {
  const File file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), "open " + path.string());
  const auto bytes = static_cast<std::size_t>(file.status().st_size);
  requireLibrary(S_ISREG(file.status().st_mode) && bytes >= sizeof(ElfW(Ehdr)), path.string());
  require(bytes <= kMaxBytes, path.string(), " is larger than ", kMaxBytes >> 20, " MiB");

  // A private copy stays whole even if the file is then overwritten in place.
  const File copy(memfd_create("kvx-library", MFD_CLOEXEC), "copy " + path.string());
  for (off_t offset = 0; offset < file.status().st_size;) {
    const auto left = static_cast<std::size_t>(file.status().st_size - offset);
    require(sendfile(copy.descriptor(), file.descriptor(), &offset, left) > 0,
            "cannot read all of ", path.string());
  }
  checkElf(Mapping(copy, bytes).bytes(), path.string());

  const std::string name = uniqueName(copy);
  SharedObject object(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL));
  if (!object) {
    std::string_view cause = dlerror();
    if (cause.starts_with(name + ": ")) cause.remove_prefix(name.size() + 2);
    fail(KVX_INCOMPATIBLE, "cannot load ", path.string(), ": ", cause);
  }
  return object;
}

}  // namespace kvx::runtime
