#include "codegen/targets/spirv/spirv.h"

#include <mlir/Target/SPIRV/SPIRVBinaryUtils.h>
#include <mlir/Target/SPIRV/Serialization.h>

#include <spirv-tools/libspirv.hpp>
#include <spirv-tools/optimizer.hpp>

#include "codegen/failure.h"
#include "codegen/targets/spirv/lowering.h"

namespace kvx {
namespace {

constexpr spv_target_env kEnvironment = SPV_ENV_VULKAN_1_2;

// Gives FMin and FMax the forms that ignore a NaN operand. GLSL.std.450 is the only extended
// instruction set in use.
void useNumberMinAndMax(llvm::MutableArrayRef<uint32_t> words) {
  constexpr uint32_t kFMin = 37, kFMax = 40, kNMin = 79, kNMax = 80;
  constexpr size_t kInstructionOperand = 4;
  for (size_t at = mlir::spirv::kHeaderWordCount; at < words.size(); at += words[at] >> 16) {
    if ((words[at] & 0xffff) != static_cast<uint32_t>(mlir::spirv::Opcode::OpExtInst)) continue;
    uint32_t& instruction = words[at + kInstructionOperand];
    if (instruction == kFMin) instruction = kNMin;
    if (instruction == kFMax) instruction = kNMax;
  }
}

}  // namespace

llvm::Expected<std::vector<uint32_t>> translateToSpirv(mlir::ModuleOp module,
                                                       const Target& target) {
  auto kernel = findKernel(module);
  if (!kernel) return kernel.takeError();
  const FirstError error(module.getContext());
  const auto lowered = to_spirv::lowerKernel(*kernel, target);
  llvm::SmallVector<uint32_t> words;
  if (!lowered || mlir::failed(mlir::spirv::serialize(*lowered, words))) {
    return failure("{0} (for Vulkan)", llvm::toString(error.take()));
  }
  useNumberMinAndMax(words);
  return std::vector<uint32_t>(words.begin(), words.end());
}

llvm::Expected<SpirvImage> finishSpirv(llvm::ArrayRef<uint32_t> words) {
  std::string complaint;
  const auto keepFirst = [&](spv_message_level_t level, const char*, const spv_position_t&,
                             const char* message) {
    if (level <= SPV_MSG_ERROR && complaint.empty()) complaint = message;
  };
  // The driver optimizes again, so these passes only undo what lowering adds.
  spvtools::Optimizer optimizer(kEnvironment);
  optimizer.SetMessageConsumer(keepFirst);
  optimizer.RegisterPass(spvtools::CreateSSARewritePass())
      .RegisterPass(spvtools::CreateSimplificationPass())
      .RegisterPass(spvtools::CreateLocalRedundancyEliminationPass())
      .RegisterPass(spvtools::CreateAggressiveDCEPass())
      .RegisterPass(spvtools::CreateBlockMergePass())
      .RegisterPass(spvtools::CreateCompactIdsPass());
  spvtools::SpirvTools tools(kEnvironment);
  tools.SetMessageConsumer(keepFirst);

  std::vector<uint32_t> optimized;
  SpirvImage image;
  if (!optimizer.Run(words.data(), words.size(), &optimized) || !tools.Validate(optimized) ||
      !tools.Disassemble(
          optimized, &image.assembly,
          SPV_BINARY_TO_TEXT_OPTION_FRIENDLY_NAMES | SPV_BINARY_TO_TEXT_OPTION_INDENT)) {
    return failure("invalid SPIR-V: {0}", complaint);
  }
  image.binary.assign(reinterpret_cast<const char*>(optimized.data()),
                      optimized.size() * sizeof(uint32_t));
  return image;
}

}  // namespace kvx
