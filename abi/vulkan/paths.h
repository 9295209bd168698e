// The ways in which Vulkan kernels multiply, and the compiler's targets that stand for them. The
// compiler shares this header with the runtime.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace kvx::vulkan {

enum class Path : std::uint8_t { Portable, Packed, Subgroup, Cooperative, Matrix };

// Of a product of cooperative matrices, with f16 operands and f32 sums: M, N and K in Vulkan's
// terms.
struct TileShape {
  // Such as "16x16x16".
  [[nodiscard]] std::string text() const;
  bool operator==(const TileShape&) const = default;

  std::uint32_t rows = 0, columns = 0, depth = 0;
};

// All that kernels can use, the best first.
inline constexpr auto kTileShapes = std::to_array<TileShape>({{16, 16, 16},
                                                              {16, 8, 16},
                                                              {8, 16, 16},
                                                              {8, 8, 16},
                                                              {16, 16, 8},
                                                              {16, 8, 8},
                                                              {8, 16, 8},
                                                              {8, 8, 8}});
inline constexpr auto kCooperativeLanes = std::to_array<std::uint32_t>({8, 16, 32, 64});
// The subgroups of the paths that treat one as a warp.
inline constexpr std::uint32_t kMatrixLanes = 32;

// A path has one target, except that the cooperative path has one for each shape and subgroup size.
struct PathTarget {
  PathTarget(Path path, TileShape shape = {}, std::uint32_t subgroupSize = 0)
      : path(path),
        shape(shape),
        lanes(path == Path::Subgroup || path == Path::Matrix ? kMatrixLanes : subgroupSize) {}

  // Such as "vulkan-packed" or "vulkan-cooperative-16x16x16-32".
  [[nodiscard]] std::string name() const;
  static std::optional<PathTarget> named(std::string_view name);
  bool operator==(const PathTarget&) const = default;

  Path path;
  TileShape shape;
  std::uint32_t lanes;  // in a subgroup; 0 if any size will do
};

}  // namespace kvx::vulkan
