#include "abi/vulkan/paths.h"

#include <map>

#include "support/errors.h"

namespace kvx::vulkan {

std::string TileShape::text() const { return concat(rows, "x", columns, "x", depth); }

std::string PathTarget::name() const {
  constexpr std::array kNames{"portable", "packed", "subgroup", "cooperative", "matrix"};
  const std::string plain = concat("vulkan-", kNames.at(static_cast<std::size_t>(path)));
  return path == Path::Cooperative ? concat(plain, "-", shape.text(), "-", lanes) : plain;
}

std::optional<PathTarget> PathTarget::named(std::string_view name) {
  static const auto kAll = [] {
    std::map<std::string, PathTarget, std::less<>> all;
    const auto add = [&](const PathTarget& target) { all.emplace(target.name(), target); };
    for (const Path path : {Path::Portable, Path::Packed, Path::Subgroup, Path::Matrix}) add(path);
    for (const TileShape shape : kTileShapes) {
      for (const std::uint32_t lanes : kCooperativeLanes) add({Path::Cooperative, shape, lanes});
    }
    return all;
  }();
  const auto found = kAll.find(name);
  return found == kAll.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace kvx::vulkan
