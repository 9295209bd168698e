#include "support/safetensors.h"

#include <algorithm>
#include <bit>
#include <format>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "support/float16.h"
#include "support/json_tree.h"
#include "support/pending_file.h"

namespace kvx {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little);
constexpr uint64_t kLengthBytes = sizeof(uint64_t);

bool hasCounts(const json& object, const char* key) {
  return object.contains(key) && object[key].is_array() &&
         std::ranges::all_of(object[key], &json::is_number_unsigned);
}

}  // namespace

SafetensorsReader::SafetensorsReader(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  const uint64_t size = file_size(path_, error);
  if (error) fail(error.message());
  file_.open(path_, std::ios::binary);
  if (!file_) fail("cannot be opened");

  uint64_t headerBytes = 0;
  file_.read(reinterpret_cast<char*>(&headerBytes), kLengthBytes);
  if (!file_ || headerBytes > size - kLengthBytes) {
    fail("not a safetensors file, or cut short in its header");
  }
  if (headerBytes > kMaxHeaderBytes) {
    fail(std::format("the header has {} bytes; the limit is {}", headerBytes, kMaxHeaderBytes));
  }
  std::string header(headerBytes, '\0');
  file_.read(header.data(), std::ssize(header));
  parseHeader(header, size - kLengthBytes - headerBytes);
}

void SafetensorsReader::parseHeader(const std::string& text, uint64_t dataBytes) {
  // Without a callback the parser takes linear time, so count the nesting in a pass of its own.
  scanJson(text, [&](size_t offset, int depth, bool /*isMember*/) {
    if ((text[offset] == '[' || text[offset] == '{') && depth == kMaxHeaderDepth) {
      fail(std::format("the header nests deeper than {} levels", kMaxHeaderDepth));
    }
  });
  const json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) fail("not a safetensors file: the header is not a JSON object");

  for (const auto& [name, fields] : header.items()) {
    if (name == "__metadata__") continue;
    const std::string quotedName = json(name).dump();
    if (!fields.contains("dtype") || !fields["dtype"].is_string() || !hasCounts(fields, "shape") ||
        !hasCounts(fields, "data_offsets") || fields["data_offsets"].size() != 2) {
      fail(quotedName + " needs a dtype, a shape and two data_offsets");
    }
    const uint64_t begin = fields["data_offsets"][0];
    const uint64_t end = fields["data_offsets"][1];
    if (begin > end || end > dataBytes) {
      fail(quotedName + " lies outside the file, which may be cut short");
    }
    entries_[name] = {.dtype = fields["dtype"],
                      .shape = fields["shape"],
                      .offset = kLengthBytes + text.size() + begin,
                      .bytes = end - begin};
  }
}

const SafetensorsReader::Entry& SafetensorsReader::entry(const std::string& name) const {
  if (!has(name)) fail("there is no tensor " + name);
  return entries_.at(name);
}

const std::vector<uint64_t>& SafetensorsReader::shape(const std::string& name) const {
  return entry(name).shape;
}

template <typename T>
std::vector<T> SafetensorsReader::load(const std::string& name) {
  const Entry& tensor = entry(name);
  uint64_t bytes = sizeof(T);
  bool overflowed = false;
  for (const uint64_t extent : tensor.shape) {
    overflowed |= __builtin_mul_overflow(bytes, extent, &bytes);
  }
  if (overflowed || bytes != tensor.bytes) {
    fail(std::format("{} has {} bytes, which does not match its shape", name, tensor.bytes));
  }
  std::vector<T> data(bytes / sizeof(T));
  file_.seekg(static_cast<std::streamoff>(tensor.offset));
  file_.read(reinterpret_cast<char*>(data.data()), static_cast<std::streamsize>(bytes));
  if (!file_) fail("cannot read " + name);
  return data;
}

std::vector<float> SafetensorsReader::floats(const std::string& name) {
  const std::string& dtype = entry(name).dtype;
  if (dtype == "F32") return load<float>(name);
  if (dtype == "F16") return widen(load<uint16_t>(name), kFloat16);
  if (dtype == "BF16") return widen(load<uint16_t>(name), kBfloat16);
  fail(std::format("{} has type {}; use F16, BF16 or F32", name, json(dtype).dump()));
}

void SafetensorsReader::fail(const std::string& message) const {
  throw std::runtime_error(std::format("{}: {}", path_.string(), message));
}

void writeSafetensors(const std::filesystem::path& path, const std::vector<NamedTensor>& tensors,
                      const std::map<std::string, std::string>& metadata) {
  json header = {{"__metadata__", metadata}};
  uint64_t offset = 0;
  for (const NamedTensor& tensor : tensors) {
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.data.size()}}};
    offset += tensor.data.size();
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');  // aligns the data
  const uint64_t length = text.size();

  PendingFile file(path);
  file.write({reinterpret_cast<const char*>(&length), kLengthBytes});
  file.write(text);
  for (const NamedTensor& tensor : tensors) {
    file.write({reinterpret_cast<const char*>(tensor.data.data()), tensor.data.size()});
  }
  file.commit();
}

}  // namespace kvx
