#include "runtime/cache/export_format.h"

#include <algorithm>
#include <array>
#include <bit>

namespace kvx::runtime {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Envelope {
  std::array<char, 8> tag{'K', 'V', 'X', 'S', 'E', 'Q'};
  std::uint32_t version = kExportVersion;
  std::uint32_t zero = 0;
  std::uint64_t bytes = 0;
  std::uint64_t checksum = 0;
};

constexpr std::uint32_t kLongestText = 1 << 16;

// It takes 8 bytes at a time, since an export has gigabytes. Each step can be undone, so a change
// within any one word always shows.
std::uint64_t checksumOf(std::span<const std::byte> bytes) {
  std::uint64_t sum = 0;
  const auto add = [&](std::span<const std::byte> part) {
    std::uint64_t word = 0;
    std::memcpy(&word, part.data(), part.size());
    sum = std::rotl((sum ^ word) * 0x9e3779b97f4a7c15, 29);
  };
  for (; bytes.size() >= sizeof sum; bytes = bytes.subspan(sizeof sum))
    add(bytes.first(sizeof sum));
  add(bytes);
  return sum;
}

}  // namespace

void sealExport(std::span<std::byte> whole) {
  const Envelope envelope{.bytes = whole.size(),
                          .checksum = checksumOf(whole.subspan(sizeof(Envelope)))};
  std::memcpy(whole.data(), &envelope, sizeof envelope);
}

ExportWriter::ExportWriter() : bytes_(sizeof(Envelope)) {}

void ExportWriter::putText(std::string_view text) {
  text = text.substr(0, kLongestText);
  put(static_cast<std::uint32_t>(text.size()));
  append(std::as_bytes(std::span(text)));
}

ExportReader::ExportReader(std::span<const std::byte> whole) {
  Envelope envelope;
  std::memcpy(&envelope, whole.data(), std::min(whole.size(), sizeof envelope));
  require(envelope.tag == Envelope().tag, "the data is not an exported kvx sequence");
  if (envelope.version != kExportVersion) {
    fail(KVX_INCOMPATIBLE, "the exported sequence has version ", envelope.version, ", but kvx ",
         KVX_VERSION, " reads only version ", kExportVersion);
  }
  require(whole.size() >= std::max(envelope.bytes, sizeof envelope),
          "the exported sequence is truncated, at ", whole.size(), " bytes");
  requireSound(whole.size() == envelope.bytes, "it has ", whole.size(), " bytes, not ",
               envelope.bytes);
  rest_ = whole.subspan(sizeof envelope);
  requireSound(envelope.zero == 0 && checksumOf(rest_) == envelope.checksum,
               "its checksum is wrong");
}

std::uint32_t ExportReader::takeCount(const char* what, std::uint32_t most) {
  const auto count = take<std::uint32_t>();
  requireSound(count <= most, what, " is ", count, ", and can be at most ", most);
  return count;
}

std::string ExportReader::takeText() {
  const std::span text = takeBytes(takeCount("the length of a name", kLongestText));
  return {reinterpret_cast<const char*>(text.data()), text.size()};
}

std::span<const std::byte> ExportReader::takeBytes(std::size_t count) {
  requireSound(count <= rest_.size(), "its counts need more bytes than it has");
  const std::span taken = rest_.first(count);
  rest_ = rest_.subspan(count);
  return taken;
}

}  // namespace kvx::runtime
