// Compiled pipelines on disk, a file for each, so that processes never merge or lock anything.
// It is only a cache: a file that is damaged, or cannot be written, costs a compile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace kvx::runtime::vulkan {

// Under KVX_CACHE_DIR, or the user's cache folder; empty if there is neither.
std::filesystem::path defaultPipelineFolder();

class PipelineFiles {
 public:
  // Past either bound, the files that were used longest ago are removed.
  struct Bounds {
    std::uintmax_t bytes = 256 << 20;
    std::size_t files = 2048;
  };

  // An empty folder keeps nothing.
  PipelineFiles(std::filesystem::path folder, Bounds bounds)
      : folder_(std::move(folder)), bounds_(bounds) {}

  // `key` is all that decides a pipeline. Returns nothing unless the file is whole.
  [[nodiscard]] std::string read(std::string_view key) const;
  void write(std::string_view key, std::string_view data) const;

 private:
  [[nodiscard]] std::filesystem::path fileOf(std::string_view key) const;
  void prune() const;

  std::filesystem::path folder_;
  Bounds bounds_;
};

}  // namespace kvx::runtime::vulkan
