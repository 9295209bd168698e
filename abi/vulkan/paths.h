// The ways in which Vulkan kernels multiply. Each is a target of the compiler, which shares this
// header with the runtime.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace kvx::vulkan {

enum class Path : std::uint8_t { Portable, Packed, Matrix };

inline constexpr std::array kPaths{Path::Portable, Path::Packed, Path::Matrix};

constexpr std::string_view targetOf(Path path) {
  constexpr std::array kTargets{"vulkan-portable", "vulkan-packed", "vulkan-matrix"};
  return kTargets.at(static_cast<std::size_t>(path));
}

constexpr std::optional<Path> pathOf(std::string_view target) {
  for (const Path path : kPaths) {
    if (targetOf(path) == target) return path;
  }
  return std::nullopt;
}

inline constexpr std::uint32_t kMatrixLanes = 32;

}  // namespace kvx::vulkan
