#include "runtime/shared_object.h"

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

#include "runtime/error.h"

namespace kvx::runtime {
namespace {

constexpr off_t kMaxBytes = off_t{1} << 30;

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

  template <typename T>
  bool read(T& value, std::uint64_t offset) const {
    return pread(descriptor_, &value, sizeof value, static_cast<off_t>(offset)) == sizeof value;
  }

 private:
  int descriptor_;
  struct stat status_{};
};

// dlopen maps segments without checking the file's size, and dies when it touches what is missing.
void checkElf(const File& file, const std::string& name) {
  ElfW(Ehdr) header{};
  require(S_ISREG(file.status().st_mode) && file.read(header, 0) &&
              std::memcmp(header.e_ident, ELFMAG, SELFMAG) == 0,
          name, " is not a library; give the folder that kvx-gen wrote, or the .so in it");
  require(file.status().st_size <= kMaxBytes, name, " is larger than ", kMaxBytes >> 20, " MiB");
  if (header.e_phentsize != sizeof(ElfW(Phdr))) {
    fail(KVX_INCOMPATIBLE, name, " is not a shared library for this kind of machine");
  }
  const auto size = static_cast<std::uint64_t>(file.status().st_size);
  const auto inside = [&](std::uint64_t offset, std::uint64_t bytes) {
    return offset <= size && bytes <= size - offset;
  };
  bool whole = inside(header.e_shoff, std::uint64_t{header.e_shnum} * header.e_shentsize);
  for (std::size_t i = 0; whole && i < header.e_phnum; ++i) {
    ElfW(Phdr) segment{};
    whole = file.read(segment, header.e_phoff + i * sizeof segment) &&
            inside(segment.p_offset, segment.p_filesz);
  }
  require(whole, name, " is truncated");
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
  checkElf(file, path.string());

  // A private copy stays whole even if the file is then overwritten in place.
  const File copy(memfd_create("kvx-library", MFD_CLOEXEC), "copy " + path.string());
  for (off_t offset = 0; offset < file.status().st_size;) {
    const auto left = static_cast<std::size_t>(file.status().st_size - offset);
    require(sendfile(copy.descriptor(), file.descriptor(), &offset, left) > 0,
            "cannot read all of ", path.string());
  }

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
