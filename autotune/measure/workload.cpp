#include "autotune/measure/workload.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <numeric>
#include <stdexcept>

#include "support/numbers.h"

namespace kvx::autotune {
namespace {

constexpr double kRaggedRatio = 100;

}  // namespace

Workload Workload::parse(std::string_view text) {
  const auto [batch, context] = parseBatchAndContext(text, {kMaxBatch, kMaxContext});
  return {.batch = batch, .context = context};
}

std::string Workload::text() const { return std::format("{}x{}", batch, context); }

std::vector<uint32_t> Workload::lengths() const {
  std::vector<uint32_t> result(batch, context);
  if (!ragged || batch == 1) return result;

  std::vector<double> weights(batch);
  for (uint32_t i = 0; i < batch; ++i) weights[i] = std::pow(kRaggedRatio, i / (batch - 1.0));
  const double unit =
      static_cast<double>(totalContext()) / std::accumulate(weights.begin(), weights.end(), 0.0);
  if (weights.back() * unit > kMaxContext) {
    throw std::invalid_argument(std::format(
        "--ragged: the longest sequence of {} would have over {} tokens", text(), kMaxContext));
  }
  std::ranges::transform(weights, result.begin(),
                         [&](double weight) { return static_cast<uint32_t>(weight * unit); });
  result.back() += totalContext() - std::accumulate(result.begin(), result.end(), uint64_t{0});
  return result;
}

}  // namespace kvx::autotune
