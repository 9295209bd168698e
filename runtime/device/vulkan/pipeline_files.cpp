#include "runtime/device/vulkan/pipeline_files.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <iterator>
#include <vector>

#include "runtime/error.h"

namespace kvx::runtime::vulkan {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "kvx-pipeline-";

std::string hashOf(std::string_view bytes) {
  return concat(std::hex, std::setfill('0'), std::setw(16), std::hash<std::string_view>{}(bytes));
}

// The header has the file format's version and a hash, since drivers trust what they are given and
// some crash on damage.
std::string headerOf(std::string_view data) { return concat("kvx pipeline 1 ", hashOf(data)); }

}  // namespace

fs::path defaultPipelineFolder() {
  for (const auto& [variable, below] :
       {std::pair("KVX_CACHE_DIR", "pipelines"), std::pair("XDG_CACHE_HOME", "kvx/pipelines"),
        std::pair("HOME", ".cache/kvx/pipelines")}) {
    const char* value = std::getenv(variable);
    if (!value || !*value) continue;
    // As the Python package reads it.
    const char* home = std::getenv("HOME");
    if (home && std::string_view(value).starts_with("~/"))
      return fs::path(home) / (value + 2) / below;
    return fs::path(value) / below;
  }
  return {};
}

fs::path PipelineFiles::fileOf(std::string_view key) const {
  return folder_ / concat(kPrefix, hashOf(key));
}

std::string PipelineFiles::read(std::string_view key) const {
  if (folder_.empty()) return {};
  const fs::path file = fileOf(key);
  std::error_code error;
  const std::uintmax_t bytes = fs::file_size(file, error);
  if (error || bytes > bounds_.bytes) return {};
  std::string text(bytes, '\0');
  std::ifstream(file, std::ios::binary).read(text.data(), static_cast<std::streamsize>(bytes));
  const std::size_t end = text.find('\n');
  std::string data = text.substr(end + 1);
  if (text.substr(0, end) != headerOf(data)) return {};
  fs::last_write_time(file, fs::file_time_type::clock::now(), error);
  return data;
}

void PipelineFiles::write(std::string_view key, std::string_view data) const {
  if (folder_.empty() || data.empty()) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  const fs::path file = fileOf(key);
  std::string draft = file.string() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  close(descriptor);
  if (std::ofstream(draft, std::ios::binary) << headerOf(data) << '\n' << data << std::flush) {
    fs::rename(draft, file, error);
  }
  fs::remove(draft, error);
  prune();
}

void PipelineFiles::prune() const {
  std::error_code error;
  std::vector<std::tuple<fs::file_time_type, std::uintmax_t, fs::path>> files;
  for (fs::directory_iterator at(folder_, error); !error && at != end(at); at.increment(error)) {
    if (!at->path().filename().string().starts_with(kPrefix)) continue;
    std::error_code gone;
    const std::uintmax_t bytes = at->file_size(gone);
    if (!gone) files.emplace_back(at->last_write_time(gone), bytes, at->path());
  }
  std::ranges::sort(files, std::greater());
  std::uintmax_t total = 0;
  std::size_t count = 0;
  for (const auto& [time, bytes, path] : files) {
    total += bytes;
    if (++count > bounds_.files || total > bounds_.bytes) fs::remove(path, error);
  }
}

}  // namespace kvx::runtime::vulkan
