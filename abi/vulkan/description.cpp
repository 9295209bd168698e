#include "abi/vulkan/description.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "support/errors.h"
#include "support/json_tree.h"

namespace kvx::vulkan {
namespace {

using Json = nlohmann::json;

constexpr int kVersion = 1;
constexpr std::size_t kMaxFileBytes = 1 << 20;
constexpr std::uint64_t kLargestSubgroup = 128;
// The runtime's own chunks of staging and scratch are this large.
constexpr std::uint64_t kLeastBytes = 1 << 20;

struct Limit {
  const char* name;
  std::uint64_t Capabilities::* member;
  std::uint64_t least;
};

#define KVX_LIMIT(name, least) \
  Limit { #name, &Capabilities::name, least }
constexpr std::array kLimits{KVX_LIMIT(maxMemoryAllocationSize, kLeastBytes),
                             KVX_LIMIT(maxMemoryAllocationCount, 1),
                             KVX_LIMIT(maxBufferSize, kLeastBytes),
                             KVX_LIMIT(maxStorageBufferRange, kLeastBytes),
                             KVX_LIMIT(maxComputeSharedMemorySize, 16384),
                             KVX_LIMIT(maxComputeWorkGroupInvocations, 128),
                             KVX_LIMIT(maxComputeWorkGroupCount, 1),
                             KVX_LIMIT(memorySize, 1),
                             KVX_LIMIT(refusedAllocationSize, kLeastBytes + 1),
                             KVX_LIMIT(maxSubmitWork, 1),
                             KVX_LIMIT(maxSubmitSeconds, 1)};
#undef KVX_LIMIT

// Null if the key is absent or null.
const Json* given(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

std::uint32_t subgroupSizesOf(const Json& list, const std::string& source) {
  const auto isSize = [](const Json& size) {
    return size.is_number_unsigned() && std::has_single_bit(size.get<std::uint64_t>()) &&
           size <= kLargestSubgroup;
  };
  requireInput(list.is_array() && !list.empty() && std::ranges::all_of(list, isSize), source,
               ": subgroupSizes must list powers of two up to ", kLargestSubgroup,
               ", as in [32, 64]");
  std::uint32_t sizes = 0;
  for (const Json& size : list) sizes |= size.get<std::uint32_t>();
  return sizes;
}

// Shapes that kvx cannot use are passed over, as they are in a device's own list.
std::bitset<kTileShapes.size()> tileShapesOf(const Json& list, const std::string& source) {
  const auto isShape = [](const Json& shape) {
    return shape.is_array() && shape.size() == 3 &&
           std::ranges::all_of(shape, &Json::is_number_unsigned);
  };
  requireInput(list.is_array() && std::ranges::all_of(list, isShape), source,
               ": matrixShapes must list each shape's M, N and K, as in [[16, 16, 16]]");
  std::bitset<kTileShapes.size()> shapes;
  for (std::size_t index = 0; index < kTileShapes.size(); ++index) {
    const auto [rows, columns, depth] = kTileShapes.at(index);
    shapes[index] = std::find(list.begin(), list.end(), Json{rows, columns, depth}) != list.end();
  }
  return shapes;
}

// The result of `read`, whose failure is named after `source`.
template <typename Read>
auto naming(const std::string& source, Read read) {
  try {
    return read();
  } catch (const std::runtime_error& error) {
    throw std::invalid_argument(concat(source, ": ", error.what()));
  }
}

}  // namespace

Capabilities parseDescription(std::string_view text, const std::string& source) {
  JsonTree tree = naming(source, [&] { return JsonTree(std::string(text)); });
  const Json& root = tree.root();
  requireInput(root.is_object(), source, " is not a JSON object");
  const Json* version = given(root, "version");
  requireInput(version && version->is_number_unsigned(), source, " has no valid \"version\"");
  requireInput(*version == kVersion, source, " has version ", version->get<std::uint64_t>(),
               ", but this kvx reads version ", kVersion);

  Capabilities device;
  if (const Json* name = given(root, "name")) {
    requireInput(name->is_string(), source, ": name must be a string");
    name->get_to(device.name);
  }
  if (const Json* sizes = given(root, "subgroupSizes")) {
    device.subgroupSizes = subgroupSizesOf(*sizes, source);
  }
  if (const Json* shapes = given(root, "matrixShapes")) {
    device.tileShapes = tileShapesOf(*shapes, source);
  }
  for (const auto& [name, member, least] : kLimits) {
    const Json* value = given(root, name);
    if (!value) continue;
    requireInput(value->is_number_unsigned() && value->get<std::uint64_t>() >= least, source, ": ",
                 name, " must be a whole number of at least ", least);
    value->get_to(device.*member);
  }
  for (std::size_t index = 0; index < kFeatureNames.size(); ++index) {
    const Json* value = given(root, kFeatureNames[index]);
    if (!value) continue;
    requireInput(value->is_boolean(), source, ": ", kFeatureNames[index], " must be true or false");
    device.features.set(static_cast<Feature>(index), value->get<bool>());
  }
  return device;
}

Capabilities readDescription(const std::filesystem::path& file) {
  const std::string source = "device description " + file.string();
  return parseDescription(naming(source, [&] { return readJsonText(file, kMaxFileBytes); }),
                          source);
}

std::string printDescription(const Capabilities& device) {
  nlohmann::ordered_json root{{"version", kVersion}, {"name", device.name}};
  for (std::uint32_t size = 1; size <= kLargestSubgroup; size *= 2) {
    if (device.subgroupSizes != UINT32_MAX && (device.subgroupSizes & size) != 0) {
      root["subgroupSizes"].push_back(size);
    }
  }
  if (!device.tileShapes.all()) {
    nlohmann::ordered_json& shapes = root["matrixShapes"] = nlohmann::ordered_json::array();
    for (std::size_t index = 0; index < kTileShapes.size(); ++index) {
      const auto [rows, columns, depth] = kTileShapes.at(index);
      if (device.tileShapes[index]) shapes.push_back({rows, columns, depth});
    }
  }
  for (const Limit& limit : kLimits) {
    if (device.*limit.member != kUnlimited) root[limit.name] = device.*limit.member;
  }
  for (std::size_t index = 0; index < kFeatureNames.size(); ++index) {
    root[kFeatureNames[index]] = device.features.has(static_cast<Feature>(index));
  }
  return root.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

void impose(const Capabilities& described, Capabilities& device) {
  device.features.keepOnly(described.features);
  device.subgroupSizes &= described.subgroupSizes;
  device.tileShapes &= described.tileShapes;
  for (const Limit& limit : kLimits) {
    device.*limit.member = std::min(device.*limit.member, described.*limit.member);
  }
}

}  // namespace kvx::vulkan
