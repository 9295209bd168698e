// A folder of this process's own, which goes with the object.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>

namespace kvx {

// It becomes TMPDIR, so what a killed child leaves behind goes too. Make it before any thread.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(const std::string& prefix) {
    std::string name =
        std::filesystem::absolute(std::filesystem::temp_directory_path()) / (prefix + "-XXXXXX");
    if (mkdtemp(name.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), "cannot create a temporary folder");
    }
    path_ = name;
    setenv("TMPDIR", name.c_str(), /*replace=*/1);  // NOLINT(concurrency-mt-unsafe): one thread
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace kvx
