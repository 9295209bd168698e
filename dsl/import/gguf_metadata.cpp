// The key-value section that a GGUF file starts with.
#include <llvm/Support/Endian.h>

#include <bit>
#include <cstdint>
#include <iterator>

#include "dsl/dialect/limits.h"
#include "dsl/import/fields.h"
#include "dsl/import/readers.h"

namespace kvx::importer {
namespace {

using nlohmann::json;

constexpr std::uint64_t kMaxKeys = 65536;
constexpr std::uint64_t kMaxKeyBytes = 65535;
constexpr std::size_t kMaxKeptTextBytes = 256;
// Of all lists together.
constexpr std::uint64_t kMaxKeptItems = 1 << 20;

enum class Type : std::uint8_t { U8, I8, U16, I16, U32, I32, F32, Bool, Text, List, U64, I64, F64 };
// 0 where it varies.
constexpr std::uint64_t kSizeOfType[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

class MetadataReader {
 public:
  explicit MetadataReader(llvm::StringRef bytes) : rest_(bytes), size_(bytes.size()) {}

  json readAll() {
    if (!rest_.consume_front(kGgufMagic)) throw Refusal("does not start as a GGUF file does");
    readVersion();
    read<std::uint64_t>();  // the number of tensors
    const auto keys = read<std::uint64_t>();
    if (keys > kMaxKeys) throw Refusal("has more keys than the limit of " + llvm::Twine(kMaxKeys));
    json metadata = json::object();
    for (std::uint64_t i = 0; i < keys; ++i) {
      const llvm::StringRef key = readText();
      if (key.size() > kMaxKeyBytes) throw Refusal("has a key longer than GGUF allows");
      metadata[key.str()] = readValue(readType());
    }
    return metadata;
  }

 private:
  llvm::StringRef take(std::uint64_t count, std::uint64_t itemSize = 1) {
    if (count > rest_.size() / itemSize) {
      if (size_ < kMaxGgufMetadataBytes) throw Refusal("ends within its metadata; is it complete?");
      throw Refusal("has more metadata than the limit of " +
                    llvm::Twine(kMaxGgufMetadataBytes >> 20) + " MiB");
    }
    const llvm::StringRef taken = rest_.take_front(count * itemSize);
    rest_ = rest_.drop_front(taken.size());
    return taken;
  }

  template <class T>
  T read() {
    return llvm::support::endian::read<T>(take(sizeof(T)).data(), order_);
  }

  // Only the version tells a big-endian file.
  void readVersion() {
    auto version = read<std::uint32_t>();
    if (version > 0xFFFF) {
      order_ = llvm::endianness::big;
      version = llvm::byteswap(version);
    }
    if (version != 2 && version != 3) {
      throw Refusal("has GGUF version " + llvm::Twine(version) + ", and kvx reads 2 and 3");
    }
  }

  Type readType() {
    const auto type = read<std::uint32_t>();
    if (type < std::size(kSizeOfType)) return static_cast<Type>(type);
    throw Refusal("has a value of unknown type " + llvm::Twine(type));
  }

  llvm::StringRef readText() { return take(read<std::uint64_t>()); }

  json readValue(Type type) {
    switch (type) {
      case Type::U8: return read<std::uint8_t>();
      case Type::I8: return read<std::int8_t>();
      case Type::U16: return read<std::uint16_t>();
      case Type::I16: return read<std::int16_t>();
      case Type::U32: return read<std::uint32_t>();
      case Type::I32: return read<std::int32_t>();
      case Type::U64: return read<std::uint64_t>();
      case Type::I64: return read<std::int64_t>();
      case Type::F32: return std::bit_cast<float>(read<std::uint32_t>());
      case Type::F64: return std::bit_cast<double>(read<std::uint64_t>());
      case Type::Bool: return read<std::uint8_t>() != 0;
      case Type::Text: return readText().take_front(kMaxKeptTextBytes).str();
      case Type::List: return readList(1);
    }
    llvm_unreachable("unknown type");
  }

  // Keeps only what could be a number for each layer.
  json readList(int depth) {
    if (depth > kMaxNesting) {
      throw Refusal("nests lists deeper than the limit of " + llvm::Twine(kMaxNesting));
    }
    const Type type = readType();
    const auto count = read<std::uint64_t>();
    json list = json::array();
    if (type == Type::Text) {
      for (std::uint64_t i = 0; i < count; ++i) readText();
    } else if (type == Type::List) {
      for (std::uint64_t i = 0; i < count; ++i) readList(depth + 1);
    } else if (count > std::min<std::uint64_t>(kLayerCount.most, kMaxKeptItems - keptItems_)) {
      take(count, kSizeOfType[static_cast<int>(type)]);
    } else {
      for (std::uint64_t i = 0; i < count; ++i) list.push_back(readValue(type));
      keptItems_ += count;
    }
    return list;
  }

  llvm::StringRef rest_;
  std::size_t size_;
  llvm::endianness order_ = llvm::endianness::little;
  std::uint64_t keptItems_ = 0;
};

}  // namespace

json readGgufMetadata(llvm::StringRef bytes) { return MetadataReader(bytes).readAll(); }

}  // namespace kvx::importer
