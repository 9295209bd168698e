// What a spec may hold, whether a number comes from its text, a flag or a model's file.
#pragma once

#include <mlir/IR/Location.h>
#include <mlir/Support/LLVM.h>

#include <cstddef>
#include <optional>

namespace kvx {

struct Bounds {
  const char* what;
  int least, most;
  int multipleOf = 1;
};

inline constexpr Bounds kLayerCount{"the number of layers", 1, 1024};
inline constexpr Bounds kQueryHeads{"the number of query heads", 1, 1024};
inline constexpr Bounds kKvHeads{"the number of KV heads", 1, 1024};
inline constexpr Bounds kHeadDim{"the head dim", 16, 512};
inline constexpr Bounds kValueDim{"the values' head dim", kHeadDim.least, kHeadDim.most};
inline constexpr Bounds kWindow{"the sliding window", 0, 1 << 30};
inline constexpr Bounds kChunk{"the attention chunk", 0, kWindow.most};
inline constexpr Bounds kBits{"bits", 1, 8};
inline constexpr Bounds kGroupTokens{"a group's tokens", 16, 128, 16};
inline constexpr Bounds kGroupChannels{"a group's channels", 16, kHeadDim.most, 16};
inline constexpr Bounds kMeanTokens{"a mean's tokens", 16, 128, 16};
inline constexpr Bounds kExactFirst{"the number of exact first tokens", 0, 128};
inline constexpr Bounds kResidualTokens{"the residual length", 0, 4096};
inline constexpr Bounds kTableSize{"the number of levels in a table", 2, 1 << kBits.most};
inline constexpr Bounds kBudgetTokens{"a count of tokens", 0, 1 << 30};
inline constexpr Bounds kObservedQueries{"the window of observed queries", 0, 1 << 30};
inline constexpr Bounds kObservedEvery{"the steps between observations", 1, 1 << 20};
inline constexpr Bounds kPyramid{"a pyramid's depth", 0, 1 << 10};
inline constexpr Bounds kPoolSize{"the pooling's size", 1, 63};

inline constexpr std::size_t kMaxSpecBytes = 1 << 20;
inline constexpr int kMaxNesting = 32;
inline constexpr std::size_t kMaxProgramOps = 1024;
inline constexpr std::size_t kMaxNormalizations = 8;  // each is a pass over the tokens
inline constexpr std::size_t kMaxSums = 8;  // in a program; each may be a pass over the group
inline constexpr std::size_t kMaxNameLength = 64;

// Each reports what would be valid at `origin`. An absent value passes.
mlir::LogicalResult checkBounds(mlir::Location origin, const Bounds& bounds,
                                std::optional<int> value);
mlir::LogicalResult checkSoftcap(mlir::Location origin, std::optional<float> softcap);
mlir::LogicalResult checkScale(mlir::Location origin, std::optional<float> scale);
mlir::LogicalResult checkRatio(mlir::Location origin, double ratio, llvm::StringRef hint = "");
mlir::LogicalResult checkPoolSize(mlir::Location origin, std::optional<int> size);
mlir::LogicalResult checkVersion(mlir::Location origin, int version);

}  // namespace kvx
