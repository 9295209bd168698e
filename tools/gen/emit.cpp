#include "tools/gen/emit.h"

#include <llvm/ADT/StringSet.h>
#include <mlir/Parser/Parser.h>

#include "codegen/failure.h"
#include "codegen/ir/lane.h"
#include "codegen/ir/lane_kernel.h"
#include "codegen/library/compile.h"
#include "codegen/library/schedule_space.h"
#include "codegen/targets/cuda/printer.h"
#include "codegen/targets/spirv/spirv.h"
#include "dsl/dialect/dialects.h"
#include "dsl/text_file.h"

namespace kvx::gen {
namespace {

llvm::Expected<std::string> translate(mlir::ModuleOp module, const Target& target,
                                      llvm::StringRef stage) {
  if (stage == "ir") return printLaneIr(module);
  if (stage == "spirv") {
    const auto assemble = [](llvm::ArrayRef<uint32_t> words) -> llvm::Expected<std::string> {
      auto image = finishSpirv(words);
      if (!image) return image.takeError();
      return std::move(image->assembly);
    };
    auto words = translateToSpirv(module, target);
    return words ? assemble(*words) : words.takeError();
  }
  auto source = printCuda(module);
  if (!source || stage == "cuda") return source;
  auto image = compileCuda(*source, target.name);
  if (!image) return image.takeError();
  return std::move(image->ptx);
}

llvm::Error append(std::string& text, mlir::ModuleOp module, const Target& target,
                   llvm::StringRef stage) {
  auto translated = translate(module, target, stage);
  if (!translated) return translated.takeError();
  if (!text.empty()) text += '\n';
  if (const auto name = module.getName(); name && stage != "ir") {
    llvm::raw_string_ostream out(text);
    out << (stage == "spirv" ? "; " : "// ");
    out.write_escaped(*name) << '\n';
  }
  text += *translated;
  return llvm::Error::success();
}

}  // namespace

std::optional<Backend> backendOfStage(llvm::StringRef stage) {
  if (stage == "cuda" || stage == "ptx") return Backend::Cuda;
  if (stage == "spirv") return Backend::Vulkan;
  return std::nullopt;
}

llvm::Expected<std::string> emitKernels(mlir::MLIRContext& context, const CacheSpec& cache,
                                        llvm::ArrayRef<KernelRequest> requests,
                                        llvm::StringRef stage) {
  std::string text;
  for (const KernelRequest& request : requests) {
    KernelModule module = buildKernel(context, cache, request);
    module->setName(request.name());
    if (llvm::Error error = append(text, *module, request.target, stage)) return error;
  }
  return text;
}

llvm::Expected<std::string> emitLaneIrFile(mlir::MLIRContext& context, llvm::StringRef path,
                                           const Target& target, llvm::StringRef stage) {
  auto source = readMlirFile(path);
  if (!source) return source.takeError();
  loadDialects(context);
  context.loadDialect<lane::LaneDialect>();
  const FirstError parseError(&context);
  auto file = mlir::parseSourceString<mlir::ModuleOp>(*source, &context, path);
  if (!file) return parseError.take();
  auto modules = llvm::to_vector(file->getOps<mlir::ModuleOp>());
  if (modules.empty()) modules.push_back(*file);
  std::string text;
  for (const mlir::ModuleOp module : modules) {
    if (llvm::Error error = append(text, module, target, stage)) return error;
  }
  return text;
}

std::string emitSchedules(const CacheSpec& cache, llvm::ArrayRef<Target> targets, Role kernel) {
  std::string text;
  llvm::StringSet<> seen;
  for (const Target& target : targets) {
    for (const LayerSpec& layer : cache.classes) {
      for (const Schedule& schedule : candidateSchedules(layer, target, kernel)) {
        if (seen.insert(schedule.text()).second) text += schedule.text() + "\n";
      }
    }
  }
  return text;
}

}  // namespace kvx::gen
