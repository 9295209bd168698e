// kvx-opt: parses, verifies, transforms and prints specs and lane IR.
#include <llvm/Support/CommandLine.h>
#include <llvm/Support/MemoryBuffer.h>
#include <mlir/Pass/Pass.h>
#include <mlir/Pass/PassRegistry.h>
#include <mlir/Tools/mlir-opt/MlirOptMain.h>
#include <mlir/Transforms/Passes.h>

#include "codegen/ir/lane.h"
#include "dsl/dialect/dialects.h"
#include "dsl/resolve/resolve.h"
#include "dsl/text_file.h"

namespace {

struct ResolvePass : mlir::PassWrapper<ResolvePass, mlir::OperationPass<mlir::ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ResolvePass)

  llvm::StringRef getArgument() const override { return "kvx-resolve"; }
  llvm::StringRef getDescription() const override {
    return "Replace a spec by its resolved form, with the shipped formats that it uses";
  }
  void getDependentDialects(mlir::DialectRegistry& registry) const override {
    kvx::registerDialects(registry);
  }

  void runOnOperation() override {
    mlir::ModuleOp spec = getOperation();
    const mlir::FailureOr<kvx::Design> design = kvx::resolve(spec, {});
    if (mlir::failed(design)) {
      signalPassFailure();
      return;
    }
    auto resolved = kvx::makeModule(spec.getLoc(), *design);
    spec.getBodyRegion().takeBody(resolved->getBodyRegion());
  }
};

int refuse(llvm::Error error) {
  llvm::errs() << "kvx-opt: error: " << llvm::toString(std::move(error)) << '\n';
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  llvm::cl::SetVersionPrinter([](llvm::raw_ostream& out) { out << "kvx-opt " KVX_VERSION "\n"; });
  mlir::registerCanonicalizer();
  mlir::registerCSE();
  mlir::PassRegistration<ResolvePass>();
  mlir::DialectRegistry registry;
  kvx::registerDialects(registry);
  registry.insert<kvx::lane::LaneDialect>();
  const auto [input, output] = mlir::registerAndParseCLIOptions(
      argc, argv, "Parses, verifies, transforms and prints kvx specs and lane IR\n", registry);

  llvm::Expected<std::string> text = kvx::readMlirFile(input == "-" ? "/dev/stdin" : input);
  if (!text) return refuse(text.takeError());
  std::string result;
  llvm::raw_string_ostream stream(result);
  const bool passed =
      mlir::succeeded(mlir::MlirOptMain(stream, llvm::MemoryBuffer::getMemBuffer(*text, input),
                                        registry, mlir::MlirOptMainConfig::createFromCLOptions()));
  if (!passed) return 1;
  // This replaces a file in one step.
  llvm::Error error = llvm::writeToOutput(output, [&](llvm::raw_ostream& out) {
    out << result;
    return llvm::Error::success();
  });
  return error ? refuse(std::move(error)) : 0;
}
