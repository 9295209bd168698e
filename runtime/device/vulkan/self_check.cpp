#include "runtime/device/vulkan/self_check.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>

#include "abi/vulkan/matrix_shapes.h"
#include "runtime/error.h"

namespace kvx::runtime::vulkan {
namespace {

alignas(16) constexpr std::uint32_t kHalvesModule[] = {
#include "runtime/device/vulkan/check_halves.inc"
};
alignas(16) constexpr std::uint32_t kArithmeticModule[] = {
#include "runtime/device/vulkan/check_arithmetic.inc"
};
alignas(16) constexpr std::uint32_t kFloat16Module[] = {
#include "runtime/device/vulkan/check_matrix_f16.inc"
};
alignas(16) constexpr std::uint32_t kBFloat16Module[] = {
#include "runtime/device/vulkan/check_matrix_bf16.inc"
};

constexpr std::uint32_t kThreads = 2 * kMatrixLanes;  // as in the sources
constexpr int kDepth = 16;
constexpr float kLeastHalf = 0x1p-24F;
// bf16's subnormals meet a factor of 2^kLift, as in the kernels, so that their products are normal.
constexpr int kLift = 80;
constexpr float kLeastLifted = 0x1p-53F;
static_assert(sizeof(LaneQuestion) == 48 && sizeof(LaneAnswer) == 16);

float valueOfHalf(std::uint32_t bits) {
  const int exponent = static_cast<int>(bits >> 10 & 31);
  const auto fraction = static_cast<float>(bits & 1023);
  float magnitude = std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 0) magnitude = fraction * kLeastHalf;
  if (exponent == 31) magnitude = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

// Of a whole number from 1 to 256, which both types hold exactly.
std::uint16_t bitsOfWhole(Operands operands, int number) {
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(number));
  return operands == Operands::BFloat16 ? bits >> 16 : (bits >> 13) - ((127 - 15) << 10);
}

// All of a matrix's elements differ, and are scrambled so that no two sums agree by symmetry.
int elementOfA(int row, int depth) { return 1 + (row * kDepth + depth) * 91 % 256; }
int elementOfB(int depth, int column) { return 1 + (depth * 8 + column) * 37 % 128; }
int elementOfC(int row, int column) { return 1 + row * 8 + column; }

// A lane's share of mma.sync.m16n8k16, in which each register holds two neighbours.
struct Lane {
  Lane(Operands operands, std::uint32_t thread)
      : group(static_cast<int>(thread % kMatrixLanes / 4)),
        pair(static_cast<int>(thread % 4 * 2)),
        isSubnormal(thread >= kMatrixLanes),
        isLifted(isSubnormal && operands == Operands::BFloat16) {}

  [[nodiscard]] int a(int index) const {
    return elementOfA(group + index / 2 % 2 * 8, pair + index % 2 + index / 4 * 8);
  }
  [[nodiscard]] int b(int index) const {
    return elementOfB(pair + index % 2 + index / 2 * 8, group);
  }
  [[nodiscard]] int c(int index) const {
    return isSubnormal ? 0 : elementOfC(group + index / 2 * 8, pair + index % 2);
  }
  [[nodiscard]] float product(int index) const {
    int sum = c(index);
    for (int depth = 0; depth < kDepth; ++depth) {
      sum += elementOfA(group + index / 2 * 8, depth) * elementOfB(depth, pair + index % 2);
    }
    return static_cast<float>(sum) * (isLifted ? kLeastLifted : isSubnormal ? kLeastHalf : 1);
  }

  int group, pair;
  bool isSubnormal, isLifted;
};

template <typename Question, typename Answer>
std::vector<Answer> ask(Driver& driver, Path path, std::span<const std::uint32_t> module,
                        std::span<const Question> questions, std::size_t answerCount,
                        std::uint32_t blocks) {
  const std::string target = PathTarget(path).name();
  const auto kernel = driver.load({.target = target.c_str(),
                                   .entry = "check",
                                   .threads = kThreads,
                                   .binary = {module.data(), module.size_bytes()}});
  std::vector<Answer> answers(answerCount);
  const std::size_t answerBytes = std::span(answers).size_bytes();
  const auto memory = driver.allocate(questions.size_bytes() + answerBytes, Memory::HostVisible);
  const std::array addresses{memory->address(), memory->address() + questions.size_bytes()};
  driver.upload(addresses[0], questions.data(), questions.size_bytes(), nullptr);
  driver.upload(addresses[1], answers.data(), answerBytes, nullptr);
  driver.launch(*kernel, std::min(blocks, driver.properties().maxBlocks), addresses, nullptr);
  driver.download(answers.data(), addresses[1], answerBytes, nullptr);
  return answers;
}

// A driver that cannot compile a check has failed it; a lost device fails the next call too.
template <typename Check>
std::string faultOf(Check check) {
  try {
    return check();
  } catch (const Error& error) {
    if (error.status() != KVX_DEVICE_ERROR) throw;
    return concat("its check could not run (", error.what(), ")");
  }
}

std::string checkMatrices(Driver& driver, Operands operands,
                          std::span<const std::uint32_t> module) {
  return faultOf([&] {
    return judgeMatrices(operands,
                         ask<LaneQuestion, LaneAnswer>(driver, Path::Matrix, module,
                                                       matrixQuestions(operands), kThreads, 1));
  });
}

}  // namespace

std::string judgeHalves(std::span<const float> widened) {
  for (std::uint32_t bits = 0; bits < kHalves; ++bits) {
    const float expected = valueOfHalf(bits);
    // Kernels do not depend on the sign of a zero.
    if (widened[bits] == expected || (std::isnan(widened[bits]) && std::isnan(expected))) continue;
    if (widened[bits] == 0 && std::abs(expected) < 1024 * kLeastHalf) {
      return "the device flushes f16 subnormals to zero when it widens them";
    }
    return concat("the device widens the f16 number ", expected, " to ", widened[bits]);
  }
  return {};
}

// Thread t adds -8 to t, in units of the least subnormal, and takes 1 + 2^-9 from (1 + 2^-10)^2.
std::vector<PairAnswer> askArithmetic(Driver& driver) {
  std::vector<PairQuestion> questions(kThreads);
  for (std::uint32_t thread = 0; thread < kThreads; ++thread) {
    questions[thread] = {0x3c010000 | thread, 0x3c018008, 0xbc020000};
  }
  return ask<PairQuestion, PairAnswer>(driver, Path::Packed, kArithmeticModule, questions, kThreads,
                                       1);
}

std::string judgeArithmetic(std::span<const PairAnswer> answers) {
  for (std::uint32_t thread = 0; thread < kThreads; ++thread) {
    if (valueOfHalf(answers[thread].sum) != (static_cast<float>(thread) - 8) * kLeastHalf) {
      return "f16 subnormals do not survive the device's sums";
    }
    if (valueOfHalf(answers[thread].fused >> 16) != 0x1p-20F) {
      return "the device does not fuse multiply-adds of f16";
    }
  }
  return {};
}

std::vector<LaneQuestion> matrixQuestions(Operands operands) {
  const MatrixShape& shape = operands == Operands::Float16 ? kFloat16Matrix : kBFloat16Matrix;
  std::vector<LaneQuestion> questions(kThreads);
  for (std::uint32_t thread = 0; thread < kThreads; ++thread) {
    const Lane lane(operands, thread);
    auto& [a, c, b] = questions[thread];
    for (int index = 0; index < std::ssize(a); ++index) {
      a.at(2 * shape.lanes->largeRegisters.at(index / 2) + index % 2) =
          lane.isSubnormal ? lane.a(index) : bitsOfWhole(operands, lane.a(index));
    }
    for (int index = 0; index < std::ssize(b); ++index) {
      b.at(index) = bitsOfWhole(operands, lane.b(index)) + (lane.isLifted ? kLift << 7 : 0);
      c.at(index) = static_cast<float>(lane.c(index));
    }
  }
  return questions;
}

std::string judgeMatrices(Operands operands, std::span<const LaneAnswer> answers) {
  for (std::uint32_t thread = 0; thread < kThreads; ++thread) {
    const Lane lane(operands, thread);
    for (int index = 0; index < 4; ++index) {
      const float product = answers[thread].at(index);
      if (product == lane.product(index)) continue;
      return concat(
          lane.isSubnormal ? "subnormals do not survive the device's matrices"
                           : "the device lays out matrices among its lanes in another way",
          " (lane ", thread % kMatrixLanes, " got ", product, " for ", lane.product(index), ")");
    }
  }
  return {};
}

void runSelfChecks(Driver& driver, Capabilities& device) {
  if (!obstacleTo(Path::Packed, device).empty()) return;
  device.halvesFault = faultOf([&] {
    return judgeHalves(ask<std::byte, float>(driver, Path::Packed, kHalvesModule, {}, kHalves, 8));
  });
  if (!obstacleTo(Path::Matrix, device).empty()) return;
  device.matrixFault = faultOf([&] { return judgeArithmetic(askArithmetic(driver)); });
  if (!device.matrixFault.empty()) return;
  device.matrixFault = checkMatrices(driver, Operands::Float16, kFloat16Module);
  if (!obstacleToBfloat16(device).empty()) return;
  device.bfloat16Fault = checkMatrices(driver, Operands::BFloat16, kBFloat16Module);
}

}  // namespace kvx::runtime::vulkan
