// Runs this folder's kernels on each backend, and holds their results against the host's.
#include <gtest/gtest.h>
#include <llvm/ADT/APFloat.h>
#include <mlir/Parser/Parser.h>

#include <bit>
#include <cmath>
#include <random>

#include "codegen/ir/lane.h"
#include "codegen/ir/lane_kernel.h"
#include "codegen/targets/cuda/nvrtc.h"
#include "codegen/targets/cuda/printer.h"
#include "codegen/targets/spirv/spirv.h"
#include "dsl/dialect/dialects.h"
#include "runtime/device/driver.h"

namespace kvx {
namespace {

using llvm::APFloat;
using runtime::Address;
using Words = std::vector<uint32_t>;

constexpr uint32_t kThreads = 64;

float asFloat(uint32_t bits) { return std::bit_cast<float>(bits); }

uint32_t narrow(float x, const llvm::fltSemantics& type) {
  if (std::isnan(x)) return 0x7fff;
  APFloat value(x);
  bool inexact = false;
  value.convert(type, APFloat::rmNearestTiesToEven, &inexact);
  return value.bitcastToAPInt().getZExtValue();
}

float widen(uint32_t pair, const llvm::fltSemantics& type) {
  return APFloat(type, llvm::APInt(16, pair & 0xffff)).convertToFloat();
}

bool same(uint32_t bits, float expected) {
  return std::isnan(expected) ? std::isnan(asFloat(bits))
                              : bits == std::bit_cast<uint32_t>(expected);
}

// Every 16-bit pattern, and the floats at and beside every tie between two 16-bit floats.
Words hardInputs() {
  Words inputs;
  std::mt19937 random(1);
  for (uint32_t half = 0; half <= 0xffff; ++half) {
    inputs.push_back((random() & 0xffff0000) | half);
    const float value = widen(half, APFloat::IEEEhalf());
    const float next = widen(half + 1, APFloat::IEEEhalf());
    const float tie = (value + (std::isinf(next) ? std::copysign(65536.0F, next) : next)) / 2;
    for (const uint32_t center :
         {std::bit_cast<uint32_t>(value), std::bit_cast<uint32_t>(tie), (half << 16) | 0x8000}) {
      inputs.insert(inputs.end(), {center - 1, center, center + 1});
    }
  }
  return inputs;
}

class Execution : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    loadDialects(context_);
    context_.loadDialect<lane::LaneDialect>();
    driver_ = onCuda() ? runtime::openCudaDriver(0) : runtime::openVulkanDriver(0);
  }

  static bool onCuda() { return GetParam() == "cuda"; }

  Address upload(const Words& words) {
    const size_t bytes = words.size() * sizeof(uint32_t);
    const Address address =
        buffers_.emplace_back(driver_->allocate(bytes, runtime::Memory::Device))->address();
    driver_->upload(address, words.data(), bytes, nullptr);
    return address;
  }

  Words download(Address address, size_t count) {
    Words words(count);
    driver_->download(words.data(), address, count * sizeof(uint32_t), nullptr);
    return words;
  }

  template <typename Arguments>
  void run(const std::string& name, uint32_t blocks, const Arguments& arguments) {
    const llvm::ExitOnError check;
    const auto module =
        mlir::parseSourceFile<mlir::ModuleOp>(KVX_KERNEL_DIR "/" + name + ".mlir", &context_);
    ASSERT_TRUE(module);
    const std::string target = onCuda() ? driver_->properties().target : GetParam();
    const std::string binary =
        onCuda() ? check(compileCuda(check(printCuda(*module)), target)).cubin
                 : check(finishSpirv(check(translateToSpirv(*module, check(findTarget(target))))))
                       .binary;
    const auto kernel = driver_->load(
        {.target = target.c_str(),
         .entry = name.c_str(),
         .threads = kThreads,
         .shared_bytes = static_cast<uint32_t>(check(findKernel(*module)).sharedBytes),
         .binary = {binary.c_str(), binary.size()}});
    driver_->launch(*kernel, blocks, arguments, nullptr);
    driver_->wait(nullptr);
  }

 private:
  mlir::MLIRContext context_{mlir::MLIRContext::Threading::DISABLED};
  std::shared_ptr<runtime::Driver> driver_;
  std::vector<std::unique_ptr<runtime::Buffer>> buffers_;
};

TEST_P(Execution, ArithmeticIsExact) {
  constexpr size_t kResults = 12;
  constexpr float kFactor = 0.3F;
  const Words inputs = hardInputs();
  const struct {
    Address in;
    float factor;
    Address out;
  } arguments{upload(inputs), kFactor, upload(Words(inputs.size() * kResults))};
  run("arithmetic", inputs.size() / kThreads, arguments);
  const Words outputs = download(arguments.out, inputs.size() * kResults);

  const auto& f16 = APFloat::IEEEhalf();
  const auto& bf16 = APFloat::BFloat();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const uint32_t bits = inputs[i];
    const float x = asFloat(bits);
    const uint32_t* got = &outputs[i * kResults];
    ASSERT_EQ(got[0], narrow(x, f16) | narrow(kFactor, f16) << 16) << bits;
    ASSERT_EQ(got[1], narrow(kFactor, bf16) | narrow(x, bf16) << 16) << bits;
    ASSERT_PRED2(same, got[2], widen(bits, f16));
    ASSERT_PRED2(same, got[3], widen(bits, bf16));
    ASSERT_PRED2(same, got[4], std::round(x));
    ASSERT_PRED2(same, got[5], std::nearbyint(x));
    ASSERT_PRED2(same, got[6], std::trunc(x));
    const volatile float product = x * kFactor;
    ASSERT_PRED2(same, got[7], product - 1);
    // A device may flush subnormal floats, and may quiet a signalling NaN instead of skipping it.
    if (std::fpclassify(x) != FP_SUBNORMAL && !APFloat(x).isSignaling()) {
      ASSERT_PRED2(same, got[8], std::fmin(x, kFactor));
      ASSERT_PRED2(same, got[9], std::fmax(-INFINITY, x));
    }
    const auto number = static_cast<int32_t>(bits);
    ASSERT_EQ(static_cast<int32_t>(got[10]), number % -7) << number;
    ASSERT_EQ(static_cast<int32_t>(got[11]), std::floor(number / -7.0)) << number;
  }
}

TEST_P(Execution, LoopsCarryTheirValues) {
  Words expected;
  for (uint32_t thread = 0; thread < kThreads; ++thread) {
    uint32_t a = 1;
    uint32_t b = 2;
    uint32_t sum = 16;
    for (uint32_t i = 2; i < thread; ++i) {
      sum += 3 * a;
      std::swap(a, b);
    }
    uint32_t steps = 0;
    for (uint32_t n = thread; n > 1; n = n % 2 != 0 ? 3 * n + 1 : n / 2) ++steps;
    expected.insert(expected.end(), {a, b, sum, steps});
  }
  const Address out = upload(Words(expected.size()));
  run("control_flow", 1, out);
  EXPECT_EQ(download(out, expected.size()), expected);
}

TEST_P(Execution, TheLastBlockSeesEveryOther) {
  constexpr uint32_t kBlocks = 200;
  const std::array arguments = {upload(Words(kBlocks / 2)), upload({0}), upload({0})};
  run("memory", kBlocks, arguments);
  const uint32_t total = kBlocks * 0x8000 + kBlocks * (kBlocks - 1) / 2;
  EXPECT_EQ(download(arguments[2], 1), Words{kThreads * total + kThreads * (kThreads - 1) / 2});
}

INSTANTIATE_TEST_SUITE_P(, Execution, testing::Values("cuda", "vulkan-portable", "vulkan-packed"),
                         [](const auto& test) {
                           return test.param.substr(test.param.find('-') + 1);
                         });

}  // namespace
}  // namespace kvx
