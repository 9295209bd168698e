// The cooperative matrices that stand in for mma.sync.m16n8k16, for the compiler and the runtime.
//
// Vulkan does not say which lane holds which element. Kernels take a lane to hold what it does in
// mma.sync, in the order given here. A device must pass self_check.h before it runs them.
#pragma once

#include <array>
#include <cstdint>

namespace kvx::runtime::vulkan {

struct MatrixShape {
  std::uint32_t columns;  // of a product of 16 rows and depth 16; those past 8 go unused
  // Which pair of elements is each register of the large operand. The small one's are its first.
  std::array<int, 4> largeRegisters;
  std::array<int, 4> sumElements;
};

// NVIDIA's driver offers bf16 only in the wider shape.
inline constexpr MatrixShape kFloat16Matrix{8, {0, 2, 1, 3}, {0, 1, 2, 3}};
inline constexpr MatrixShape kBFloat16Matrix{16, {0, 2, 1, 3}, {0, 1, 4, 5}};

}  // namespace kvx::runtime::vulkan
