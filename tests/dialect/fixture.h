#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <mlir/IR/MLIRContext.h>

#include <stdexcept>
#include <string>

#include "dsl/resolve/load.h"

namespace kvx {

class SpecTest : public testing::Test {
 protected:
  // Adds a small geometry.
  static Overrides shaped(Overrides overrides = {}) {
    overrides.qHeads = overrides.qHeads.value_or(8);
    overrides.headDim = overrides.headDim.value_or(128);
    return overrides;
  }

  static LoadedSpec valueOf(llvm::Expected<LoadedSpec> spec) {
    if (!spec) throw std::runtime_error(llvm::toString(spec.takeError()));
    return std::move(*spec);
  }

  static std::string errorOf(llvm::Expected<LoadedSpec> spec) {
    return spec ? "no error" : llvm::toString(spec.takeError());
  }

  llvm::Expected<LoadedSpec> text(llvm::StringRef spec, const Overrides& overrides = {}) {
    return loadSpecText(context_, spec, "spec.mlir", overrides);
  }

  llvm::Expected<LoadedSpec> preset(llvm::StringRef name, const Overrides& overrides = shaped()) {
    return loadPreset(context_, name, overrides);
  }

  mlir::MLIRContext context_{mlir::MLIRContext::Threading::DISABLED};
};

}  // namespace kvx
