// The cooperative matrices that stand in for mma.sync.m16n8k16, for the compiler and the runtime.
//
// Vulkan does not say which lane holds which element. Kernels take a lane to hold what it does in
// mma.sync, in the order given here. A device must pass self_check.h before it runs them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace kvx::vulkan {

// Which of a lane's elements are which registers of mma.sync.
struct LaneMapping {
  // The pair of elements for each register of the A operand. The B operand's are its first pairs.
  std::array<int, 4> largeRegisters;
  std::array<int, 4> sumElements;
};

struct MatrixShape {
  std::uint32_t rows, columns, depth;
  std::optional<LaneMapping> lanes;  // absent if it is not known
};

// Columns past 8 go unused. NVIDIA's driver offers bf16 only in the wider shape.
inline constexpr MatrixShape kFloat16Matrix{16, 8, 16, LaneMapping{{0, 2, 1, 3}, {0, 1, 2, 3}}};
inline constexpr MatrixShape kBFloat16Matrix{16, 16, 16, LaneMapping{{0, 2, 1, 3}, {0, 1, 4, 5}}};

}  // namespace kvx::vulkan
