#include "tests/conformance/output_error.h"

#include <algorithm>
#include <format>

namespace kvx::conformance {
namespace {

// On the relative L2 error of one query's output, and so of its softmax denominator too.
double boundFor(Type model) { return model == Type::F16 ? 2e-3 : 1e-2; }

// Leaves out what rounding a subnormal output must lose.
double relativeError(std::span<const float> got, std::span<const double> want, Type outType) {
  const double smallestNormal = outType == Type::F16 ? 0x1p-14 : 0x1p-126;
  const double halfSpacing = outType == Type::F16 ? 0x1p-25 : 0x1p-134;
  double error = 0, norm = 0;
  for (std::size_t c = 0; c < want.size(); ++c) {
    if (!std::isfinite(got[c])) return INFINITY;
    const double excused = std::abs(want[c]) < smallestNormal ? halfSpacing : 0;
    error += std::pow(std::max(0.0, std::abs(got[c] - want[c]) - excused), 2);
    norm += want[c] * want[c];
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

std::string worstChannel(std::span<const float> got, std::span<const double> want) {
  std::size_t worst = 0;
  for (std::size_t c = 0; c < want.size() && std::isfinite(got[worst]); ++c) {
    if (!(std::abs(got[c] - want[c]) <= std::abs(got[worst] - want[worst]))) worst = c;
  }
  return std::format("channel {} is {}, not {:.7}", worst, got[worst], want[worst]);
}

}  // namespace

double logitRounding(const Layer& layer, std::span<const float> query, double largestKey) {
  const auto channels = static_cast<double>(query.size());
  double size = 0;
  for (const float x : query) size += std::abs(x) * largestKey;
  size *= layer.scale != 0 ? layer.scale : 1 / std::sqrt(channels);
  return std::ceil(channels / 16) * 0x1p-23 * size;
}

OutputError compareOutput(const QueryOutput& got, const reference::AttentionResult& want,
                          Type model, double rounding) {
  const double bound = boundFor(model);
  const double error = relativeError(got.out, want.out, got.type);
  if (error > bound) {
    return {error, std::format("the relative error is {:.3}, over {}; {}", error, bound,
                               worstChannel(got.out, want.out))};
  }
  if (got.lse && !(std::abs(*got.lse - want.logSumExp) <= bound + rounding)) {
    return {error, std::format("the log-sum-exp is {}, not {:.8}", *got.lse, want.logSumExp)};
  }
  return {error};
}

}  // namespace kvx::conformance
