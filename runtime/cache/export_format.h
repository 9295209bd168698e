// The envelope of an exported sequence, and the numbers within it. All is little-endian.
//
//   8 bytes  "KVXSEQ" and two zeros
//   u32      the version
//   u32      zero
//   u64      the size of the whole
//   u64      the checksum of what follows
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "runtime/error.h"

namespace kvx::runtime {

inline constexpr std::uint32_t kExportVersion = 1;

// Fills in the envelope, for which `whole` starts with room.
void sealExport(std::span<std::byte> whole);

// Fails unless something that an export says is possible.
template <typename... Parts>
void requireSound(bool condition, const Parts&... parts) {
  require(condition, "the exported sequence is damaged: ", parts...);
}

class ExportWriter {
 public:
  ExportWriter();

  template <typename Number>
    requires std::is_arithmetic_v<Number>
  void put(Number number) {
    append(std::as_bytes(std::span(&number, 1)));
  }
  void putText(std::string_view text);
  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }

 private:
  void append(std::span<const std::byte> more) {
    bytes_.insert(bytes_.end(), more.begin(), more.end());
  }

  std::vector<std::byte> bytes_;
};

class ExportReader {
 public:
  // Checks the envelope.
  explicit ExportReader(std::span<const std::byte> whole);

  template <typename Number>
    requires std::is_arithmetic_v<Number>
  Number take() {
    Number number{};
    std::memcpy(&number, takeBytes(sizeof number).data(), sizeof number);
    return number;
  }
  // Fails, naming `what`, if the count is above `most`.
  std::uint32_t takeCount(const char* what, std::uint32_t most);
  std::string takeText();
  std::span<const std::byte> takeBytes(std::size_t count);
  [[nodiscard]] std::span<const std::byte> rest() const { return rest_; }

 private:
  std::span<const std::byte> rest_;
};

}  // namespace kvx::runtime
