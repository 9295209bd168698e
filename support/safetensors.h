// Reads and writes safetensors files: a length, a JSON header, then little-endian data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace kvx {

// Loads only the tensors that are asked for. Every error names the file.
class SafetensorsReader {
 public:
  static constexpr uint64_t kMaxHeaderBytes = 16 << 20;
  static constexpr int kMaxHeaderDepth = 16;

  explicit SafetensorsReader(std::filesystem::path path);

  [[nodiscard]] bool has(const std::string& name) const { return entries_.contains(name); }
  [[nodiscard]] const std::vector<uint64_t>& shape(const std::string& name) const;
  // The tensor must be F16, BF16 or F32.
  std::vector<float> floats(const std::string& name);

  [[noreturn]] void fail(const std::string& message) const;

 private:
  struct Entry {
    std::string dtype;
    std::vector<uint64_t> shape;
    uint64_t offset = 0;  // in the file
    uint64_t bytes = 0;
  };

  void parseHeader(const std::string& text, uint64_t dataBytes);
  [[nodiscard]] const Entry& entry(const std::string& name) const;
  template <typename T>
  std::vector<T> load(const std::string& name);

  std::filesystem::path path_;
  std::ifstream file_;
  std::map<std::string, Entry> entries_;
};

struct NamedTensor {
  std::string name;
  std::string dtype;  // "F32", "U8"
  std::vector<uint64_t> shape;
  std::span<const std::byte> data;
};

// Replaces the file atomically. List tensors of wider types first, so that each is aligned.
void writeSafetensors(const std::filesystem::path& path, const std::vector<NamedTensor>& tensors,
                      const std::map<std::string, std::string>& metadata);

}  // namespace kvx
