#include "dsl/dialect/limits.h"

#include <mlir/IR/Diagnostics.h>

#include <cmath>
#include <format>

#include "dsl/dialect/kvx_dialect.h"

namespace kvx {

mlir::LogicalResult checkBounds(mlir::Location origin, const Bounds& bounds,
                                std::optional<int> value) {
  if (!value) return mlir::success();
  if (*value >= bounds.least && *value <= bounds.most && *value % bounds.multipleOf == 0) {
    return mlir::success();
  }
  auto error = mlir::emitError(origin) << bounds.what << " must be ";
  if (bounds.multipleOf > 1) error << "a multiple of " << bounds.multipleOf << " ";
  return error << "from " << bounds.least << " to " << bounds.most << ", not " << *value;
}

mlir::LogicalResult checkSoftcap(mlir::Location origin, std::optional<float> softcap) {
  // The kernels' tanh is off by a few fp32 roundings of 1, which the cap multiplies.
  constexpr int kMost = 1000;
  if (!softcap || *softcap == 0 || (std::isnormal(*softcap) && *softcap > 0 && *softcap <= kMost)) {
    return mlir::success();
  }
  return mlir::emitError(origin) << "the soft cap must be positive and at most " << kMost
                                 << ", or 0 for none";
}

mlir::LogicalResult checkScale(mlir::Location origin, std::optional<float> scale) {
  if (!scale || (std::isnormal(*scale) && *scale > 0)) return mlir::success();
  return mlir::emitError(origin) << "the attention scale must be positive and finite";
}

mlir::LogicalResult checkRatio(mlir::Location origin, double ratio, llvm::StringRef hint) {
  if (ratio >= 0 && ratio <= 1) return mlir::success();
  return mlir::emitError(origin) << std::format("a ratio must be from 0 to 1, not {}", ratio)
                                 << hint;
}

mlir::LogicalResult checkPoolSize(mlir::Location origin, std::optional<int> size) {
  if (mlir::failed(checkBounds(origin, kPoolSize, size))) return mlir::failure();
  if (size.value_or(1) % 2 == 1) return mlir::success();
  return mlir::emitError(origin) << kPoolSize.what << " must be odd, so that it has a middle";
}

mlir::LogicalResult checkVersion(mlir::Location origin, int version) {
  if (version >= 1 && version <= kSpecVersion) return mlir::success();
  return mlir::emitError(origin) << "this spec has version " << version
                                 << ", and the newest that kvx " KVX_VERSION " reads is "
                                 << kSpecVersion;
}

}  // namespace kvx
