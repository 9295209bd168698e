#include "dsl/resolve/load.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/MemoryBufferRef.h>
#include <mlir/Bytecode/BytecodeReader.h>
#include <mlir/IR/Diagnostics.h>
#include <mlir/IR/Verifier.h>
#include <mlir/Parser/Parser.h>

#include "dsl/dialect/dialects.h"
#include "dsl/dialect/limits.h"
#include "dsl/dialect/syntax_errors.h"
#include "dsl/resolve/resolve.h"
#include "dsl/shipped.h"
#include "dsl/text_file.h"

namespace kvx {
namespace {

using llvm::StringRef;

llvm::Error checkShape(StringRef text, StringRef fileName) {
  if (text.size() > kMaxSpecBytes) {
    return fileError(fileName,
                     "is larger than the limit of " + llvm::Twine(kMaxSpecBytes >> 20) + " MiB");
  }
  if (text.contains('\0') || mlir::isBytecode(llvm::MemoryBufferRef(text, fileName))) {
    return fileError(fileName, "is not text; a spec is a .mlir file in UTF-8");
  }
  return checkMlirNesting(text, fileName, kMaxNesting);
}

std::string describe(mlir::Location location, StringRef fileName) {
  if (const auto named = llvm::dyn_cast<mlir::NameLoc>(location)) return named.getName().str();
  const auto place = llvm::dyn_cast<mlir::FileLineColLoc>(location);
  if (!place || place.getLine() == 0) return fileName.str();
  return (place.getFilename().getValue() + ":" + llvm::Twine(place.getLine()) + ":" +
          llvm::Twine(place.getColumn()))
      .str();
}

std::string print(mlir::ModuleOp module) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  for (mlir::Operation& op : *module.getBody()) {
    if (!text.empty()) stream << '\n';
    op.print(stream, mlir::OpPrintingFlags().useLocalScope());
    stream << '\n';
  }
  return text;
}

// A file's first line describes it.
std::vector<Preset> describeFiles(llvm::ArrayRef<ShippedFile> files) {
  std::vector<Preset> presets;
  for (const ShippedFile& file : files) {
    presets.push_back({file.name.str(), file.text.split('\n').first.trim("/ \r").str()});
  }
  return presets;
}

}  // namespace

llvm::Expected<LoadedSpec> loadSpecText(mlir::MLIRContext& context, StringRef text,
                                        StringRef fileName, const Overrides& overrides) {
  if (llvm::Error error = checkShape(text, fileName)) return error;
  loadDialects(context);
  std::string firstError;
  bool isParsed = false;
  const mlir::ScopedDiagnosticHandler handler(&context, [&](mlir::Diagnostic& diagnostic) {
    if (firstError.empty() && diagnostic.getSeverity() == mlir::DiagnosticSeverity::Error) {
      firstError = describe(diagnostic.getLocation(), fileName) + ": " +
                   (isParsed ? diagnostic.str() : explainSyntaxError(diagnostic, text));
    }
  });

  // The copy gives the parser the final null that it needs.
  const mlir::ParserConfig config(&context, /*verifyAfterParse=*/false);
  auto module = mlir::parseSourceString<mlir::ModuleOp>(text.str(), config, fileName);
  isParsed = true;
  if (!module || mlir::failed(mlir::verify(*module))) return llvm::createStringError(firstError);
  const mlir::FailureOr<Design> design = resolve(*module, overrides);
  if (mlir::failed(design)) return llvm::createStringError(firstError);
  std::string resolved = print(*makeModule(module->getLoc(), *design));
  return LoadedSpec{std::move(module), makeCacheSpec(*design), std::move(resolved)};
}

llvm::Expected<LoadedSpec> loadSpecFile(mlir::MLIRContext& context, StringRef path,
                                        const Overrides& overrides) {
  llvm::Expected<std::string> text = readTextFile(path, kMaxSpecBytes);
  if (!text) return text.takeError();
  return loadSpecText(context, *text, path, overrides);
}

llvm::Expected<LoadedSpec> loadPreset(mlir::MLIRContext& context, StringRef name,
                                      const Overrides& overrides) {
  if (const ShippedFile* file = findShipped(shippedPresets(), name)) {
    return loadSpecText(context, file->text, name.str() + ".mlir", overrides);
  }
  const auto names = llvm::map_range(shippedPresets(), [](auto& file) { return file.name; });
  return llvm::createStringError("there is no preset '" + name + "'; the presets are " +
                                 llvm::join(names, ", "));
}

std::vector<Preset> listPresets() { return describeFiles(shippedPresets()); }

std::vector<Preset> listPolicies() { return describeFiles(shippedPolicies()); }

}  // namespace kvx
