// Tiny kernels that confirm, when a device opens, what the faster paths assume and Vulkan does not
// promise. Their sources are the .spvasm files beside this one.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "abi/vulkan/capabilities.h"
#include "runtime/device/vulkan/api.h"

namespace kvx::runtime::vulkan {

// Runs the checks that the device's features allow, and notes in `device` what they find.
void runSelfChecks(Driver& driver, Capabilities& device);

// Each judgement is empty if all is right, and otherwise says what is not.

// Of every f16 number, in the order of their bits.
inline constexpr std::uint32_t kHalves = 1 << 16;
std::string judgeHalves(std::span<const float> widened);

// Pairs of f16: in the low half a sum of subnormals, and in the high half a product whose rounding
// error is wanted.
struct alignas(16) PairQuestion {
  std::uint32_t x, y, z;
};
struct PairAnswer {
  std::uint32_t sum, fused;
};
std::vector<PairAnswer> askArithmetic(Driver& driver);
std::string judgeArithmetic(std::span<const PairAnswer> answers);

// What one lane is given, and what it answers. Two subgroups each multiply once: the first distinct
// whole numbers, and the second subnormals.
struct alignas(16) LaneQuestion {
  std::array<std::uint16_t, 8> a;  // in the order of the cooperative matrix's elements
  std::array<float, 4> c;
  std::array<std::uint16_t, 4> b;
};
using LaneAnswer = std::array<float, 4>;
enum class Operands : std::uint8_t { Float16, BFloat16 };

std::vector<LaneQuestion> matrixQuestions(Operands operands);
std::string judgeMatrices(Operands operands, std::span<const LaneAnswer> answers);

}  // namespace kvx::runtime::vulkan
