// kvx-opt: parses, verifies, transforms and prints specs and lane IR.
#include <llvm/Support/CommandLine.h>
#include <mlir/Pass/Pass.h>
#include <mlir/Pass/PassRegistry.h>
#include <mlir/Tools/mlir-opt/MlirOptMain.h>
#include <mlir/Transforms/Passes.h>

#include "dsl/dialects.h"
#include "dsl/resolve.h"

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

}  // namespace

int main(int argc, char** argv) {
  llvm::cl::SetVersionPrinter([](llvm::raw_ostream& out) { out << "kvx-opt " KVX_VERSION "\n"; });
  mlir::registerCanonicalizer();
  mlir::registerCSE();
  mlir::PassRegistration<ResolvePass>();
  mlir::DialectRegistry registry;
  kvx::registerDialects(registry);
  return mlir::asMainReturnCode(mlir::MlirOptMain(
      argc, argv, "Parses, verifies, transforms and prints kvx specs and lane IR\n", registry));
}
